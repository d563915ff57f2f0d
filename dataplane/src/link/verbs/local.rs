//! What the settings make of a port's tables.

use super::address::FULL_MEMBER;
use super::{Endpoint, Error, GidChoice, Options, PortInfo};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    /// With no queue pair yet.
    pub endpoint: Endpoint,
    pub gid: GidChoice,
    pub pkey_index: u16,
    pub lmc: u8,
}

impl Local {
    pub fn new(port: &PortInfo, options: &Options) -> Result<Self, Error> {
        let refuse = |was_set: bool| {
            move |problem| {
                (if was_set { Error::Setting } else { Error::Down })(format!("{port}: {problem}"))
            }
        };
        let gid = GidChoice::among(&port.gids, options.gid_index)
            .map_err(refuse(options.gid_index.is_some()))?;
        let (pkey_index, pkey) =
            find_pkey(&port.pkeys, options.pkey).map_err(refuse(options.pkey.is_some()))?;
        let endpoint = Endpoint {
            network: gid.gid.network,
            gid: gid.gid.address,
            lid: port.lid,
            needs_grh: port.needs_grh,
            pkey,
            qkey: options.qkey,
            queue_pair: 0,
            mtu: port.mtu,
        };
        Ok(Self { endpoint, gid, pkey_index, lmc: port.lmc })
    }
}

/// The index and value of the wanted partition's entry, or else of the first. A full membership
/// comes before a limited one, as two limited members cannot talk.
fn find_pkey(table: &[u16], wanted: Option<u16>) -> Result<(u16, u16), String> {
    let entries = || (0..).zip(table.iter().copied()).filter(|(_, pkey)| pkey & !FULL_MEMBER != 0);
    let matches =
        entries().filter(|(_, pkey)| wanted.is_none_or(|it| (pkey ^ it) & !FULL_MEMBER == 0));
    matches.min_by_key(|(_, pkey)| pkey & FULL_MEMBER == 0).ok_or_else(|| {
        let Some(wanted) = wanted else {
            return "it is in no partition; check the subnet manager".into();
        };
        let known: Vec<_> = entries().map(|(_, pkey)| format!("{pkey:#06x}")).collect();
        format!(
            "it is not in the partition of P_Key {wanted:#06x}; have the subnet manager add it, \
             or choose from {}",
            known.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_found_by_value() {
        let table = [0x7fff, 0, 0x0012, 0x8000, 0x8012, 0x0034];
        assert_eq!(find_pkey(&table, None), Ok((4, 0x8012)));
        assert_eq!(find_pkey(&table[..4], None), Ok((0, 0x7fff)));
        assert_eq!(find_pkey(&table, Some(0x0012)), Ok((4, 0x8012)));
        assert_eq!(find_pkey(&table, Some(0x8034)), Ok((5, 0x0034)));
        let error = find_pkey(&table, Some(0x8000)).unwrap_err();
        assert!(error.ends_with("0x7fff, 0x0012, 0x8012, 0x0034"), "{error}");
    }
}
