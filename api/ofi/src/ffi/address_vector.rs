//! `fi_av`.

use std::ffi::{c_char, c_int, c_void};

use spinwire::Address;

use super::call::{call, counting};
use super::memory::{copy_out, copy_text_out, slice, text};
use super::object::{DomainObject, Object, header, pointer};
use super::unsupported::table;
use crate::address_vector::AddressVector;
use crate::errno::{Errno, Result, explained};
use crate::naming::{self, Place};
use crate::sys::*;

pub type AddressVectorObject = Object<fid_av, usize>;

static BASE: fi_ops = table!(fi_ops { close: close, } unsupported: bind control ops_open);
static CALLS: fi_ops_av = table!(fi_ops_av { insert: insert, insertsvc: insert_service, remove: remove, lookup: look_up, straddr: describe, }
    unsupported: insertsym av_set);

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    opened: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let (shared, attributes) = (&DomainObject::at(domain).shared, &mut *attributes);
        if !attributes.name.is_null() || attributes.flags & !FI_SYMMETRIC != 0 {
            return Err(Errno(FI_ENOSYS));
        } else if attributes.type_ == FI_AV_UNSPEC {
            attributes.type_ = FI_AV_TABLE;
        }
        let key = shared.control(|domain| domain.vectors.insert(AddressVector::default()));
        let public = fid_av { fid: header(FI_CLASS_AV, context, &BASE), ops: pointer(&CALLS) };
        *opened = AddressVectorObject::open(public, shared, key);
        Ok(())
    })
}

unsafe extern "C" fn close(vector: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        AddressVectorObject::close(vector, |it| {
            it.shared.control(|domain| domain.close_vector(it.own))
        })
    })
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    errors: *mut c_void,
) -> c_int {
    // SAFETY: the rules. With `FI_SYNC_ERR`, the context is an array for the errors.
    counting(|| unsafe {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        let vector = AddressVectorObject::at(vector);
        // Before the domain is locked, as asking a node and service takes time.
        let addresses = slice(addresses.cast::<[u8; Address::LEN]>(), count).iter();
        let addresses = Vec::from_iter(addresses.map(|bytes| Ok(naming::address_in(bytes)?)));
        let outcomes = vector.shared.control(|domain| {
            let insert = |address: Result<_>| domain.insert_address(vector.own, address?);
            Vec::from_iter(addresses.into_iter().map(insert))
        });
        let mut inserted = 0;
        for (place, index) in outcomes.into_iter().enumerate() {
            inserted += usize::from(index.is_ok());
            if !indices.is_null() {
                *indices.add(place) = index.map_or(NO_ADDRESS, |index| index as fi_addr_t);
            }
            if flags & FI_SYNC_ERR != 0 {
                *errors.cast::<u32>().add(place) = index.err().map_or(0, |error| error.0);
            }
        }
        Ok(inserted)
    })
}

unsafe extern "C" fn insert_service(
    vector: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    index: *mut fi_addr_t,
    flags: u64,
    error: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    unsafe {
        let Some(place) = Place::new(text(node).as_deref(), text(service).as_deref(), false) else {
            let why = "the node cannot be found, or the service is not a port's number";
            return call(|| Err(explained(FI_EINVAL, why)));
        };
        insert(vector, place.to_bytes().as_ptr().cast(), 1, index, flags, error)
    }
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    indices: *mut fi_addr_t,
    count: usize,
    _flags: u64,
) -> c_int {
    // SAFETY: the rules.
    let (vector, indices) = unsafe { (AddressVectorObject::at(vector), slice(indices, count)) };
    call(|| {
        vector.shared.control(|domain| {
            indices.iter().try_for_each(|&index| domain.remove_address(vector.own, index as usize))
        })
    })
}

unsafe extern "C" fn look_up(
    vector: *mut fid_av,
    index: fi_addr_t,
    bytes: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let vector = AddressVectorObject::at(vector);
        let address =
            vector.shared.control(|domain| domain.vectors[vector.own].get(index as usize));
        copy_out(&address.ok_or(Errno(FI_EINVAL))?.to_bytes(), bytes, &mut *len);
        Ok(())
    })
}

unsafe extern "C" fn describe(
    _: *mut fid_av,
    address: *const c_void,
    text: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the rules.
    call::<c_int>(|| unsafe {
        let bytes = slice(address.cast(), Address::LEN);
        let words = match (Place::text_in(bytes), Address::from_bytes(bytes)) {
            (Some(place), _) => place.into(),
            (_, Ok(address)) => address.to_string(),
            (_, Err(error)) => error.to_string(),
        };
        copy_text_out(words.as_bytes(), text, len.replace(words.len() + 1));
        Ok(())
    });
    text
}
