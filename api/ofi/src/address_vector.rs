//! An address vector. A map and a table are the same here: an `fi_addr_t` is an index.

use std::collections::BTreeSet;

use spinwire::Address;

#[derive(Default)]
pub struct AddressVector {
    addresses: Vec<Option<Address>>,
    /// A table must reuse the lowest index first.
    free: BTreeSet<usize>,
}

impl AddressVector {
    pub fn insert(&mut self, address: Address) -> usize {
        let index = self.free.pop_first().unwrap_or_else(|| {
            self.addresses.push(None);
            self.addresses.len() - 1
        });
        self.addresses[index] = Some(address);
        index
    }

    pub fn remove(&mut self, index: usize) -> Option<Address> {
        let address = self.addresses.get_mut(index)?.take()?;
        self.free.insert(index);
        Some(address)
    }

    pub fn get(&self, index: usize) -> Option<Address> {
        *self.addresses.get(index)?
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Address)> {
        self.addresses.iter().enumerate().filter_map(|(index, slot)| Some((index, slot.as_ref()?)))
    }
}
