//! The bytes that count against `max_buffered_bytes`, and the rules for admitting more.

#[derive(Default)]
pub(super) struct Budget {
    limit: usize,
    /// Large arguments that are being pulled or served.
    pub arguments: usize,
    /// Large replies that their callers have yet to release.
    pub replies: usize,
    /// Messages that wait on congested links.
    pub backlogs: usize,
    /// Large replies that this side is pulling. They have a limit of their own, or an engine that
    /// calls itself could wait for itself.
    pub fetching: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.used_by_serving() + self.fetching
    }

    fn used_by_serving(&self) -> usize {
        self.arguments + self.replies + self.backlogs
    }

    pub fn is_overdrawn(&self) -> bool {
        self.arguments + self.replies > self.limit
    }

    /// One request always gets through, however many replies lie unfetched.
    pub fn admits_arguments(&self, size: usize) -> bool {
        self.arguments == 0 || self.arguments + self.replies + size <= self.limit
    }

    pub fn admits_reply(&self, size: usize) -> bool {
        self.used_by_serving() + size <= self.limit
    }

    pub fn admits_fetch(&self, size: u64) -> bool {
        size <= self.limit.saturating_sub(self.fetching) as u64
    }
}
