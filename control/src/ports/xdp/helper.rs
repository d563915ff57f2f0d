//! The privileged helper, and a worker's way to it. Each connection is one worker's [`Lease`] of one queue.
//!
//! A worker proves that a port is its own by passing the socket, which its user must have made.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::lease::{Claimed, Lease, Terms, Wanted};
use super::{Refusal, groups};
use crate::fork::ClosedOnFork;
use crate::settings::XdpMode;

/// Every message has this length, so that a stream keeps them apart.
const MESSAGE: usize = 1024;
const VERSION: u8 = 1;
const PATIENCE: Duration = Duration::from_secs(5);
/// Far more than an adapter has queues.
const MOST_CONNECTIONS: usize = 1024;

#[derive(BorshSerialize, BorshDeserialize)]
enum Request {
    Open { version: u8, device: String },
    Claim(Wanted),
    Release(u8),
}

fn send(
    stream: &UnixStream,
    message: &impl BorshSerialize,
    files: &[BorrowedFd],
) -> io::Result<()> {
    let (mut bytes, mut space) =
        ([0; MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
    message.serialize(&mut &mut bytes[..])?;
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    rustix::io::retry_on_intr(|| {
        net::sendmsg(stream, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

fn receive<T: BorshDeserialize>(stream: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut bytes, mut space) =
        ([0; MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let receive = || {
        net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    };
    if rustix::io::retry_on_intr(receive)?.bytes != MESSAGE {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let files = control.drain().filter_map(|it| {
        if let RecvAncillaryMessage::ScmRights(files) = it { Some(files) } else { None }
    });
    Ok((T::deserialize(&mut &bytes[..])?, files.flatten().collect()))
}

pub struct Client {
    _closed_on_fork: ClosedOnFork,
    stream: UnixStream,
}

impl Client {
    pub fn connect(path: &Path) -> io::Result<Self> {
        let stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { _closed_on_fork: ClosedOnFork::new([stream.as_fd()].into_iter()), stream })
    }

    fn ask<T: BorshDeserialize>(
        &self,
        request: &Request,
        files: &[BorrowedFd],
    ) -> Result<(T, Vec<OwnedFd>), Refusal> {
        let answer = send(&self.stream, request, files)
            .and_then(|()| receive::<Result<T, String>>(&self.stream));
        let (answer, files) = answer.map_err(|error| {
            // A late answer must not be taken for the next one's.
            let _ = self.stream.shutdown(std::net::Shutdown::Both);
            Refusal::Other(format!(
                "the helper does not answer ({error}); check that `spinwire xdp-helper` runs"
            ))
        })?;
        Ok((answer.map_err(Refusal::Other)?, files))
    }

    pub fn open(&self, device: &str) -> Result<(Terms, [OwnedFd; 2]), Refusal> {
        let (terms, files) =
            self.ask(&Request::Open { version: VERSION, device: device.into() }, &[])?;
        Ok((terms, files.try_into().map_err(|_| no_descriptor())?))
    }

    pub fn claim(
        &self,
        udp: BorrowedFd,
        wanted: Wanted,
    ) -> Result<Option<(Claimed, OwnedFd)>, Refusal> {
        let (claimed, mut files): (Option<Claimed>, _) =
            self.ask(&Request::Claim(wanted), &[udp])?;
        claimed.map(|claimed| Ok((claimed, files.pop().ok_or_else(no_descriptor)?))).transpose()
    }

    pub fn release(&self, port: u8) {
        let _ = self.ask::<()>(&Request::Release(port), &[]);
    }
}

fn no_descriptor() -> Refusal {
    Refusal::Other("the helper's descriptors did not arrive; raise `ulimit -n`".into())
}

/// Gives each who connects a queue of one of `devices`, and returns only on an error.
pub fn serve(listener: &UnixListener, devices: Vec<String>, mode: Option<XdpMode>) -> io::Error {
    let devices = Arc::new(devices);
    loop {
        match listener.accept() {
            Ok((stream, _)) if Arc::strong_count(&devices) <= MOST_CONNECTIONS => {
                let devices = devices.clone();
                let _ = std::thread::Builder::new()
                    .spawn(move || serve_worker(&stream, &devices, mode));
            }
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EBADF | libc::EINVAL | libc::ENOTSOCK)
                ) =>
            {
                return error;
            }
            // It is out of threads or descriptors until some worker leaves.
            _ => std::thread::sleep(groups::REVIEW_EVERY),
        }
    }
}

fn serve_worker(stream: &UnixStream, devices: &[String], mode: Option<XdpMode>) -> io::Result<()> {
    let refuse = |text: String| send(stream, &Err::<(), _>(text), &[]);
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let user = net::sockopt::socket_peercred(stream)?.uid.as_raw();
    let Request::Open { version: VERSION, device } = receive(stream)?.0 else {
        return refuse("the helper is of another release; restart it".into());
    };
    if !devices.contains(&device) {
        return refuse(format!(
            "the helper serves only {}; give it `--device` for this one too",
            devices.join(" and ")
        ));
    }
    let (mut lease, terms, files) = match Lease::open(&device, mode) {
        Ok(opened) => opened,
        Err(refusal) => return refuse(format!("in the helper, {refusal}")),
    };
    send(stream, &Ok::<_, String>(terms), &files.each_ref().map(AsFd::as_fd))?;
    drop(files);
    stream.set_read_timeout(Some(groups::REVIEW_EVERY))?;
    loop {
        lease.review();
        match receive(stream) {
            Ok((Request::Claim(wanted), mut files)) => {
                let udp = files
                    .pop()
                    .filter(|it| rustix::fs::fstat(it).is_ok_and(|status| status.st_uid == user));
                let not_theirs = || {
                    Refusal::Other(
                        "the socket is another user's; make the node after changing user".into(),
                    )
                };
                match udp.ok_or_else(not_theirs).and_then(|udp| lease.claim(udp, wanted)) {
                    Ok(claimed) => {
                        let (claimed, socket) = claimed.unzip();
                        send(
                            stream,
                            &Ok::<_, String>(claimed),
                            socket.as_ref().map(AsFd::as_fd).as_slice(),
                        )?;
                    }
                    Err(refusal) => refuse(refusal.to_string())?,
                }
            }
            Ok((Request::Release(port), _)) => {
                lease.release(port.into());
                send(stream, &Ok::<_, String>(()), &[])?;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return Ok(()),
        }
    }
}
