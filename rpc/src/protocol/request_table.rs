//! The requests of one link, by the ids that their caller has chosen.

use crate::wire::CallId;

/// One lies outside the map, so a caller that makes one call at a time costs no hashing.
pub(super) struct RequestTable<T> {
    single: Option<(CallId, T)>,
    others: foldhash::HashMap<CallId, T>,
}

impl<T> Default for RequestTable<T> {
    fn default() -> Self {
        Self { single: None, others: Default::default() }
    }
}

impl<T> RequestTable<T> {
    pub fn len(&self) -> usize {
        self.others.len() + usize::from(self.single.is_some())
    }

    #[inline]
    pub fn get(&self, id: CallId) -> Option<&T> {
        match &self.single {
            Some((known, request)) if *known == id => Some(request),
            _ if self.others.is_empty() => None,
            _ => self.others.get(&id),
        }
    }

    pub fn get_mut(&mut self, id: CallId) -> Option<&mut T> {
        match &mut self.single {
            Some((known, request)) if *known == id => Some(request),
            _ => self.others.get_mut(&id),
        }
    }

    /// For an id that it does not have.
    #[inline]
    pub fn insert(&mut self, id: CallId, request: T) {
        match &mut self.single {
            Some(_) => drop(self.others.insert(id, request)),
            vacant => *vacant = Some((id, request)),
        }
    }

    #[inline]
    pub fn remove(&mut self, id: CallId) -> Option<T> {
        let single = self.single.take_if(|(known, _)| *known == id);
        single.map(|(_, request)| request).or_else(|| self.others.remove(&id))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.single.iter().map(|(_, request)| request).chain(self.others.values())
    }

    /// In the order of their ids, so that a simulation replays.
    pub fn into_values(self) -> impl Iterator<Item = T> {
        let mut all = Vec::from_iter(self.single.into_iter().chain(self.others));
        all.sort_unstable_by_key(|(id, _)| *id);
        all.into_iter().map(|(_, request)| request)
    }
}
