//! caloris's errors as Python's exceptions, and seconds as durations.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// One of the classes in `caloris._errors`.
pub fn exception(py: Python<'_>, error: impl Into<caloris::Error>) -> PyErr {
    let error = error.into();
    let details = (format!("{:?}", error.kind()), error.to_string(), error.may_have_run());
    let made = py.import("caloris._errors").and_then(|it| it.call_method1("from_native", details));
    made.map_or_else(|why| why, PyErr::from_value)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Into<caloris::Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error))
    }
}

/// `None` is no limit, which Python writes as `math.inf`.
pub fn limit(seconds: f64) -> PyResult<Option<Duration>> {
    match seconds.is_nan() {
        true => Err(PyValueError::new_err("a timeout is a number of seconds, not NaN")),
        false => Ok(Duration::try_from_secs_f64(seconds.max(0.0)).ok()),
    }
}
