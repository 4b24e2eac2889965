//! The hashes by which two programs find out that they disagree on an RPC's types.

/// The fingerprints of an RPC's two types. Zero means unknown, and matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fingerprints {
    pub arguments: u32,
    pub reply: u32,
}

impl Fingerprints {
    pub const fn new(arguments: u32, reply: u32) -> Self {
        Self { arguments, reply }
    }

    /// Which of the two differs, if either does.
    pub fn disagreement(self, other: Self) -> Option<&'static str> {
        let differ = |one, other| one != other && one != 0 && other != 0;
        if differ(self.arguments, other.arguments) {
            Some("arguments")
        } else {
            differ(self.reply, other.reply).then_some("reply")
        }
    }
}
