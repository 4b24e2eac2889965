//! Reading the pools of threads from a file.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};

use crate::{Printable, ThreadPoolConfig};

type Pools = BTreeMap<String, ThreadPoolConfig>;

/// Reads the pools as any map is read, but warns of a name that is given twice.
pub(super) fn deserialize_all<'de, D: Deserializer<'de>>(from: D) -> Result<Pools, D::Error> {
    from.deserialize_map(PoolsVisitor)
}

struct PoolsVisitor;

impl<'de> Visitor<'de> for PoolsVisitor {
    type Value = Pools;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to pools")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Pools, A::Error> {
        let mut pools = Pools::new();
        while let Some((name, pool)) = entries.next_entry::<String, _>()? {
            if pools.insert(name.clone(), pool).is_some() {
                tracing::warn!(
                    "`thread_pools.{}` is given twice; the last counts",
                    Printable(name)
                );
            }
        }
        Ok(pools)
    }
}
