//! Works out from the cabling alone what torus a fabric is meant to be.

pub mod cabling;
mod fit;
mod orientation;
mod seeds;
mod tree;

use cabling::Cabling;
use fit::Graph;
use itertools::Itertools;

use super::topology::Fabric;
use super::torus::config::{Config, DEFAULT_GROUP_CAPACITY};
use super::torus::geometry::{DIMENSIONS, Direction};
use super::torus::layout::Layout;
use super::torus::{Lanes, Routing};
use super::wording::listed;

pub struct Survey<'f> {
    /// Where the switches belong, which may be more than OpenSM's placement finds.
    pub layout: Layout<'f>,
    pub config: Config,
    /// Why OpenSM would not route all of the fabric even so.
    pub obstacle: Option<String>,
    /// The smallest trees are meshes too.
    pub may_be_tree: bool,
}

pub enum NoTorus {
    Tree,
    Irregular,
}

pub fn survey(fabric: &Fabric) -> Result<Survey<'_>, NoTorus> {
    let graph = Graph::of(fabric);
    let levels = graph.has_levels();
    if graph.is_plainly_tree() || (levels && graph.fans_out()) {
        return Err(NoTorus::Tree);
    }
    let may_be_tree = levels || graph.has_no_ring();
    let credible = |it: &Survey| {
        let Cabling { miscabled, missing } = Cabling::of(&it.layout);
        // Any small fabric fits some mesh, if enough is taken to be wrong and missing.
        let close_fit = !may_be_tree && 4 * missing.len() <= graph.cables;
        close_fit || (miscabled.is_empty() && it.obstacle.is_none())
    };
    let found = if graph.is_too_dense() { None } else { search(&graph, may_be_tree) };
    found.filter(credible).ok_or(if may_be_tree { NoTorus::Tree } else { NoTorus::Irregular })
}

fn search<'f>(graph: &Graph<'f>, may_be_tree: bool) -> Option<Survey<'f>> {
    let (fabric, found) = (graph.fabric, fit::best_layouts(graph));
    // OpenSM treats z apart, so damage may be routable with the axes in one order only.
    let mut surveys = found
        .iter()
        .cartesian_product((0..DIMENSIONS).permutations(DIMENSIONS))
        .filter_map(|(found, axes)| {
            let layout = orientation::with_axes(found, [axes[0], axes[1], axes[2]]);
            let config = configure(&layout)?;
            Some(Survey { obstacle: obstacle(fabric, &config), layout, config, may_be_tree })
        });
    let first = surveys.next()?;
    if first.obstacle.is_none() {
        return Some(first);
    }
    Some(surveys.find(|survey| survey.obstacle.is_none()).unwrap_or(first))
}

fn obstacle(fabric: &Fabric, config: &Config) -> Option<String> {
    match Routing::compute(fabric, config, Lanes::default()) {
        Err(refusal) => Some(format!("OpenSM would refuse to route this fabric: {refusal}")),
        Ok(Routing { layout, .. }) => {
            let unplaced = listed(layout.unplaced().map(|switch| layout.name(switch)));
            (!unplaced.is_empty())
                .then(|| format!("OpenSM would leave {unplaced} unplaced, and without routes"))
        }
    }
}

fn configure(layout: &Layout) -> Option<Config> {
    let group_sizes = layout.order.iter().flat_map(|&switch| {
        Direction::all()
            .map(move |way| layout.group(switch, way).len())
            .chain([layout.local_group(switch).len()])
    });
    Some(Config {
        shape: layout.shape,
        seeds: seeds::choose(layout)?,
        group_capacity: group_sizes.fold(DEFAULT_GROUP_CAPACITY, usize::max),
        port_order: Vec::new(),
    })
}
