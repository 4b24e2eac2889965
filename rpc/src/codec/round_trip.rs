//! Decides about a value that is not written quite as it is read: it may travel if what decodes from
//! its bytes is written just as it was.

use super::checker::{Checker, Findings};
use super::encoder::Encoder;
use super::failure::Failure;
use super::{EncodesAs, Value, record};
use crate::{Bytes, ErrorKind};

#[cold]
#[inline(never)]
pub(super) fn verify<A: Value>(
    value: &(impl EncodesAs<A> + ?Sized),
    encoded: &Checker,
    limit: usize,
) -> Result<(), Failure> {
    let bytes = encoded.output.to_bytes()?;
    let outcome = match record::<A>(&bytes) {
        Ok(copy) if is_written_alike(&copy, &bytes, encoded.findings, limit)? => return Ok(()),
        Ok(_) => "it would arrive as another value".to_owned(),
        Err(cause) => format!("it would not decode: {}", super::reason(&cause)),
    };
    let mut strict = Checker::new::<A>(limit);
    strict.is_strict = true;
    Err(match value.serialize_as(Encoder::new(&mut strict)) {
        Ok(()) => Failure::mismatch(outcome),
        Err(difference) => Failure::mismatch(format_args!("{difference} ({outcome})")),
    })
}

fn is_written_alike<A: Value>(
    copy: &A,
    bytes: &Bytes,
    findings: Findings,
    limit: usize,
) -> Result<bool, Failure> {
    let mut again = Checker::new::<A>(limit);
    match copy.serialize(Encoder::new(&mut again)) {
        Err(failure) if failure.kind() == ErrorKind::Exhausted => return Err(failure),
        Err(_) => return Ok(false),
        Ok(()) => {}
    }
    // A twin can have differences that the type itself has not.
    if (Findings { has_differences: true, ..again.findings }) != findings {
        return Ok(false);
    }
    // A hash map is written in any order. Fields that have changed places must not pass for that.
    let may_reorder = again.has_collection && findings.misplaced_fields == 0;
    let again = again.output.to_bytes()?;
    Ok(again == *bytes || may_reorder && histogram(&again) == histogram(bytes))
}

fn histogram(bytes: &[u8]) -> [usize; 256] {
    let mut counts = [0; 256];
    bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    counts
}
