//! Finds the shape that explains most of the cabling.
//!
//! A guess is one switch, a grouping of its neighbours into dimensions, and radices. Placement
//! grows each guess, and the layout that disagrees least with the cables wins. Guesses start
//! from several switches, so that no one fault can mislead them all.

use std::cmp::Reverse;

use itertools::Itertools;

use super::orientation::normalised;
use crate::fabric::topology::{Fabric, SwitchId};
use crate::fabric::torus::config::Seed;
use crate::fabric::torus::geometry::{DIMENSIONS, Direction, Position, Shape};
use crate::fabric::torus::layout::Layout;
use crate::fabric::torus::placement::place_despite_conflicts;

const MAX_ORIGINS: usize = 24;
const MAX_MISSING_SWITCHES: usize = 16;
/// The search ends after guesses worth this many switches, which takes some seconds.
const EFFORT: usize = 4_000_000;

/// The neighbours of a switch by dimension: one or two in each.
type Frame = Vec<Vec<SwitchId>>;

/// The layouts with the fewest faults, the likeliest first. There are several if a ring of four
/// can be seen in more than one way, and none if the cabling resembles no torus.
pub fn best_layouts<'f>(graph: &Graph<'f>) -> Vec<Layout<'f>> {
    let fabric = graph.fabric;
    let switches = fabric.switches.len();
    let origins = graph.origins().map(|origin| (origin, graph.frames(origin))).collect_vec();
    let sizes = switches..=switches + MAX_MISSING_SWITCHES.min(switches / 2);
    let (mut best, mut least, mut effort) =
        (Vec::<Layout>::new(), Faults { stray: graph.cables / 4 + 1, absent: graph.cables / 2 }, 0);
    let sorted = |radix: [usize; DIMENSIONS]| radix.into_iter().sorted().collect_vec();
    for (size, (origin, frames)) in sizes.cartesian_product(&origins) {
        // So close a fit is no accident: the radices are known, and only another origin may help.
        let settled = best
            .first()
            .filter(|_| 50 * least.weight() < graph.cables)
            .map(|it| sorted(it.shape.radix));
        let holes = size - switches;
        if holes >= least.weight() || (settled.is_some() && least.stray == 0) || effort > EFFORT {
            break;
        }
        let guesses = frames
            .iter()
            .flat_map(|frame| radices(size, frame.len()).map(move |radix| (frame, radix)));
        let layouts = guesses
            .filter(|(frame, radix)| {
                graph.allows(frame, radix)
                    && settled.as_ref().is_none_or(|it| *it == sorted(*radix))
            })
            .map(|(frame, radix)| normalised(&grow(fabric, *origin, frame, radix)))
            .inspect(|_| effort += switches)
            .min_set_by_key(|layout| Faults::of(layout, graph).weight());
        if let Some(faults) = layouts.first().map(|layout| Faults::of(layout, graph))
            && faults.weight() < least.weight()
            && 4 * faults.stray <= graph.cables
        {
            (best, least) = (layouts, faults);
        }
    }
    best
}

/// Where a layout and the cabling disagree, with parallel cables as one.
struct Faults {
    /// Cables that do not join neighbours.
    stray: usize,
    /// Neighbours without a cable. They count, or a roomy shape would explain any wrong cable.
    absent: usize,
}

impl Faults {
    fn of(layout: &Layout, graph: &Graph) -> Self {
        let edges =
            layout.shape.positions().cartesian_product((0..DIMENSIONS).map(Direction::plus));
        let edges = edges.filter(|&(from, way)| layout.shape.neighbour(from, way).is_some());
        let (mut stray, mut absent) = (graph.cables, 0);
        for (from, way) in edges {
            match layout.at(from).and_then(|switch| layout.next(switch, way)) {
                Some(_) => stray -= 1,
                None => absent += 1,
            }
        }
        Self { stray, absent }
    }

    /// Cables fail more often than they are plugged in wrongly.
    fn weight(&self) -> usize {
        2 * self.stray + self.absent
    }
}

/// The switches and who is cabled to whom, with parallel cables as one.
pub struct Graph<'f> {
    pub fabric: &'f Fabric,
    /// In order of port.
    pub neighbours: Vec<Vec<SwitchId>>,
    pub cables: usize,
}

impl<'f> Graph<'f> {
    pub fn of(fabric: &'f Fabric) -> Self {
        let neighbours = fabric.switches.iter().enumerate().map(|(id, switch)| {
            switch
                .links()
                .map(|(_, far)| far.switch)
                .filter(|&far| far != id)
                .unique()
                .collect_vec()
        });
        let neighbours = neighbours.collect_vec();
        Self { fabric, cables: neighbours.iter().map(Vec::len).sum::<usize>() / 2, neighbours }
    }

    /// The switches that have the most neighbours and lie on the most squares, taken from all
    /// over the fabric.
    fn origins(&self) -> impl Iterator<Item = SwitchId> {
        let possible =
            (0..self.neighbours.len()).filter(|&it| self.neighbours[it].len() <= 2 * DIMENSIONS);
        let stride = self.neighbours.len().div_ceil(MAX_ORIGINS);
        let rank = |&origin: &SwitchId| {
            let pairs = self.neighbours[origin].iter().array_combinations();
            (
                Reverse(pairs.filter(|&[&a, &b]| self.square(origin, a, b)).count()),
                Reverse(self.neighbours[origin].len()),
                origin % stride,
            )
        };
        possible.sorted_by_cached_key(rank).take(MAX_ORIGINS)
    }

    fn square(&self, origin: SwitchId, first: SwitchId, second: SwitchId) -> bool {
        self.neighbours[first]
            .iter()
            .any(|far| *far != origin && self.neighbours[second].contains(far))
    }

    /// The likeliest groupings. Neighbours in different dimensions span a square, and those in
    /// one dimension do not, unless in a ring of four.
    fn frames(&self, origin: SwitchId) -> Vec<Frame> {
        let frames = groupings(&self.neighbours[origin])
            .into_iter()
            .filter(|frame| frame.len() <= DIMENSIONS);
        let lacking_squares = |frame: &Frame| {
            let across =
                frame.iter().array_combinations().flat_map(|[a, b]| a.iter().cartesian_product(b));
            across.filter(|&(&a, &b)| !self.square(origin, a, b)).count()
        };
        let mut frames = frames.min_set_by_key(lacking_squares);
        // Rings of four survive failures that two open dimensions do not, but OpenSM cannot place
        // one on its own. A dimension tends to have as many parallel cables one way as the other.
        let width = |to: &SwitchId| {
            self.fabric.switches[origin].links().filter(|(_, far)| far.switch == *to).count()
        };
        let lopsided =
            |frame: &Frame| frame.iter().filter(|pair| !pair.iter().map(width).all_equal()).count();
        frames.sort_by_key(|frame| (frame.len() == 1, lopsided(frame), frame.len()));
        frames
    }

    fn allows(&self, frame: &Frame, radix: &[usize; DIMENSIONS]) -> bool {
        frame.iter().zip(radix).all(|(neighbours, &radix)| match neighbours[..] {
            [a, b] if self.neighbours[a].contains(&b) => radix == 3,
            [_, _] => radix >= 3,
            _ => true,
        })
    }
}

/// Every way to split into pairs and singles, those that pair adjacent ports first.
fn groupings(neighbours: &[SwitchId]) -> Vec<Frame> {
    let Some((&first, rest)) = neighbours.split_first() else { return vec![Frame::new()] };
    let partners = rest.iter().copied().map(Some).chain([None]);
    let with_partner = |partner: Option<SwitchId>| {
        let others = rest.iter().copied().filter(|&it| Some(it) != partner).collect_vec();
        groupings(&others).into_iter().map(move |mut frame| {
            frame.insert(0, std::iter::once(first).chain(partner).collect());
            frame
        })
    };
    partners.flat_map(with_partner).collect()
}

/// The radices with this product that use just the first `dimensions`, the most even first.
fn radices(size: usize, dimensions: usize) -> impl Iterator<Item = [usize; DIMENSIONS]> {
    let divisors = |of: usize| (1..=of).filter(move |&it| of.is_multiple_of(it));
    let all = divisors(size).flat_map(|x| divisors(size / x).map(move |y| [x, y, size / x / y]));
    all.filter(|radix| (0..DIMENSIONS).all(|it| (radix[it] > 1) == (it < dimensions)))
        .sorted_by_key(|radix| radix.iter().sum::<usize>())
}

fn grow<'f>(
    fabric: &'f Fabric,
    origin: SwitchId,
    frame: &Frame,
    radix: [usize; DIMENSIONS],
) -> Layout<'f> {
    let guid = |switch: SwitchId| fabric.switches[switch].endpoint.node_guid;
    let neighbours = Direction::all().filter_map(|way| {
        let neighbour = frame.get(way.dimension)?.get(usize::from(!way.plus))?;
        Some((way, guid(*neighbour)))
    });
    let seed = Seed {
        origin: guid(origin),
        position: Position::default(),
        neighbours: neighbours.collect(),
    };
    let mut layout = place_despite_conflicts(fabric, Shape::new(radix, [true; DIMENSIONS]), &seed);
    place_stragglers(&mut layout);
    layout.claim_all();
    layout
}

/// Places what OpenSM's search cannot: a switch goes to the free position that more of its
/// cables point to than to any other.
fn place_stragglers(layout: &mut Layout) {
    let mut waiting: std::collections::VecDeque<_> = layout.unplaced().collect();
    while let Some(switch) = waiting.pop_front() {
        if layout.position(switch).is_some() {
            continue;
        }
        let peers = || layout.fabric.switches[switch].links().map(|(_, far)| far.switch);
        let shape = layout.shape;
        let beside = |at| Direction::all().filter_map(move |way| shape.neighbour(at, way));
        let free = peers().filter_map(|peer| layout.position(peer)).unique().flat_map(beside);
        let votes = free.filter(|&position| layout.at(position).is_none()).counts();
        if let [(position, _)] = votes.into_iter().max_set_by_key(|&(_, count)| count)[..] {
            waiting.extend(peers());
            layout.put(switch, position);
        }
    }
}
