//! Tells a tree from a torus by the cabling, without searching for a layout.

use std::collections::VecDeque;

use itertools::Itertools;

use super::fit::Graph;
use crate::fabric::topology::SwitchId;
use crate::fabric::torus::geometry::DIMENSIONS;

const MAX_NEIGHBOURS: usize = 2 * DIMENSIONS;
/// A cable within a level misleads only the roots that are near it.
const MAX_ROOTS: usize = 24;

impl Graph<'_> {
    /// Whether the switches have more neighbours than a quarter of wrong cables could explain.
    pub fn is_too_dense(&self) -> bool {
        let spare = self.neighbours.iter().map(|it| it.len().saturating_sub(MAX_NEIGHBOURS));
        2 * spare.sum::<usize>() > self.cables
    }

    pub fn has_no_ring(&self) -> bool {
        self.cables < self.neighbours.len()
    }

    /// Leaves of a tree have the very same neighbours, which in a torus only those opposite in a
    /// lone square or a row of three do. There it is the hosts that tell.
    pub fn is_plainly_tree(&self) -> bool {
        let switches = self.neighbours.len();
        if switches <= 4 && self.neighbours.iter().all(|it| it.len() <= 2) {
            return self.has_levels();
        }
        let alike = self.neighbours.iter().map(|it| it.iter().sorted().collect_vec()).counts();
        let twins: usize = alike.values().filter(|&&count| count > 1).sum();
        switches > 4 && 2 * twins > switches
    }

    /// In a sound torus no switch has over six neighbours, and no two have three in common.
    pub fn fans_out(&self) -> bool {
        self.neighbours.iter().any(|it| it.len() > MAX_NEIGHBOURS)
            || self.neighbours.iter().enumerate().any(|(switch, neighbours)| {
                let second = neighbours.iter().flat_map(|&it| &self.neighbours[it]);
                second.filter(|&&it| it != switch).counts().values().any(|&common| common > 2)
            })
    }

    /// In a tree the cables join odd levels to even ones, and the hosts are on the lowest level.
    /// That allows for a few cables within a level, and a few hosts on the spines.
    pub fn has_levels(&self) -> bool {
        let switches = self.neighbours.len();
        let hosts = (0..switches).map(|it| self.fabric.host_ports(it).count()).collect_vec();
        let leaves = hosts.iter().positions(|&it| it > 0).collect_vec();
        let fits = |&root: &SwitchId| {
            let even = self.even_distances(root);
            let within = self.neighbours.iter().enumerate().flat_map(|(switch, neighbours)| {
                neighbours.iter().filter(move |&&it| it > switch).map(move |&it| (switch, it))
            });
            let within = within.filter(|&(one, other)| even[one] == even[other]).count();
            let below: usize = leaves.iter().filter(|&&it| even[it]).map(|&it| hosts[it]).sum();
            8 * within <= self.cables && 4 * below >= 3 * hosts.iter().sum::<usize>()
        };
        switches > 2
            && leaves.len() > 1
            && 5 * leaves.len() >= switches
            && leaves.iter().step_by(leaves.len().div_ceil(MAX_ROOTS)).any(fits)
    }

    /// By switch, whether it is an even number of hops from the root.
    fn even_distances(&self, root: SwitchId) -> Vec<bool> {
        let mut even = vec![None; self.neighbours.len()];
        let mut waiting = VecDeque::from([(root, true)]);
        while let Some((switch, parity)) = waiting.pop_front() {
            if even[switch].is_none() {
                even[switch] = Some(parity);
                waiting.extend(self.neighbours[switch].iter().map(|&it| (it, !parity)));
            }
        }
        even.into_iter().map(|it| it == Some(true)).collect()
    }
}
