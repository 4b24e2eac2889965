//! The fabric to discover: a fat tree of engines, all on one thread.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use caloris::{Engine, EngineGroup, Rpc};

/// A node answers with the addresses of its neighbours.
pub const NEIGHBOURS: Rpc<(), Vec<String>> = Rpc::new("neighbours");

/// Nodes are numbered hosts first, then leaf switches, then spine switches.
pub struct Topology {
    pub neighbours: Vec<Vec<usize>>,
    pub dead: Vec<usize>,
}

impl Topology {
    /// Each host hangs on one leaf, and each leaf on every spine.
    pub fn fat_tree(nodes: usize, dead: usize) -> Result<Self> {
        ensure!(nodes >= 3, "a fat tree has at least 3 nodes");
        let (leaves, spines) = (nodes.div_ceil(24), nodes.div_ceil(48));
        let hosts = nodes - leaves - spines;
        // Only hosts die, and not the first, so that every node can be found from there.
        ensure!(dead < hosts, "at most {} of {nodes} nodes can be dead", hosts - 1);
        let downlinks = (0..hosts).map(|host| (host, hosts + host % leaves));
        let uplinks = (hosts..hosts + leaves)
            .flat_map(|leaf| (hosts + leaves..nodes).map(move |spine| (leaf, spine)));
        let mut neighbours = vec![Vec::new(); nodes];
        for (one, other) in downlinks.chain(uplinks) {
            neighbours[one].push(other);
            neighbours[other].push(one);
        }
        Ok(Self {
            neighbours,
            dead: (0..dead).map(|index| 1 + index * (hosts - 1) / dead).collect(),
        })
    }

    /// Prints the nodes' addresses on one line, and serves them for ever.
    pub fn host(&self, transport: &str, delay: Duration) -> Result<()> {
        let engines = self
            .neighbours
            .iter()
            .map(|_| Engine::listen(transport))
            .collect::<Result<Vec<_>, _>>()?;
        let addresses = engines
            .iter()
            .map(|engine| engine.address().map(str::to_owned))
            .collect::<Option<Vec<_>>>();
        let addresses = addresses.context("a listening engine has an address")?;
        for (node, engine) in engines.iter().enumerate() {
            let answer: Vec<_> = self.neighbours[node]
                .iter()
                .map(|neighbour| addresses[*neighbour].clone())
                .collect();
            let delay = if self.dead.contains(&node) { Duration::MAX } else { delay };
            engine.handle_async(NEIGHBOURS, async move |request, ()| {
                request.sleep(delay).await.map(|()| answer)
            })?;
        }
        let mut group = EngineGroup::new(engines)?;
        println!("{}", addresses.join(" "));
        Ok(group.serve()?)
    }
}
