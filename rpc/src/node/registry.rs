//! The names that have a handler.

use std::collections::BTreeMap;

use crate::wire::{Name, Provider};
use crate::{Error, ErrorKind, Result};

/// The names in each provider that has any, by their hashes.
#[derive(Default)]
pub(crate) struct Registry(BTreeMap<Provider, BTreeMap<u64, Name>>);

impl Registry {
    /// With `may_exist`, the same name is not an error.
    pub fn add(&mut self, name: &Name, may_exist: bool) -> Result<()> {
        let names = self.0.entry(name.id.provider).or_default();
        let message = match names.get(&name.id.hash) {
            Some(first) if *first.text != *name.text => {
                format!("{name} has the same hash as {first}; rename one of them")
            }
            Some(_) if !may_exist => format!("{name} has a handler already"),
            _ => {
                names.insert(name.id.hash, name.clone());
                return Ok(());
            }
        };
        Err(Error::new(ErrorKind::AlreadyRegistered, message))
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, name: &Name) -> bool {
        let Some(names) = self.0.get_mut(&name.id.provider) else { return false };
        let is_known = names.get(&name.id.hash).is_some_and(|known| *known.text == *name.text);
        if is_known && names.remove(&name.id.hash).is_some() && names.is_empty() {
            self.0.remove(&name.id.provider);
        }
        is_known
    }

    pub fn names_in(&self, provider: Provider) -> impl Iterator<Item = &Name> {
        self.0.get(&provider).into_iter().flat_map(BTreeMap::values)
    }
}
