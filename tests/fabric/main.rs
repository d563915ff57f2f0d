//! `spinwire fabric`, run as an operator runs it.

mod captures;
mod check;
mod draw;
mod files;
mod init;
mod naive;
mod path;
mod route;
mod site;
mod tree;
mod what_if;
mod wiring;
