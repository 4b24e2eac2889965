//! Python's values as [`Dynamic`] ones, and back.

use caloris::raw::{Dynamic, Payload, Shape};
use caloris::{Bytes, Error, ErrorKind};
use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{
    PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PyMemoryView, PySet, PyString,
    PyTuple, PyType,
};
use pyo3::{IntoPyObjectExt, intern};

use crate::memory::{Exposure, RemoteBulk};

/// A list that holds itself ends here.
const MAX_DEPTH: u32 = 128;

/// Why an object is no value, and where in the whole it lies.
struct Unfit {
    why: String,
    path: String,
}

impl From<PyErr> for Unfit {
    fn from(why: PyErr) -> Self {
        Self { why: why.to_string(), path: String::new() }
    }
}

impl Unfit {
    fn at(mut self, step: std::fmt::Arguments<'_>) -> Self {
        self.path.insert_str(0, &step.to_string());
        self
    }
}

/// The bytes that a type of that shape would have for `object`.
pub fn encode(
    shape: &Shape,
    object: &Bound<'_, PyAny>,
    max_value_bytes: usize,
) -> caloris::Result<Payload> {
    let value = to_dynamic(object, MAX_DEPTH).map_err(|Unfit { why, path }| {
        let place = match path.trim_start_matches('.') {
            "" => String::new(),
            path => format!("at `{path:.200}`: "),
        };
        Error::refused(
            ErrorKind::TypeMismatch,
            format_args!("cannot encode the value: {place}{why}"),
        )
    })?;
    Payload::encode_dynamic(shape, value, max_value_bytes, |shape, part| {
        Ok(match (shape, part) {
            (Shape::Enum(_) | Shape::Option(_), part) => part,
            // A dataclass's name counts only where it chooses a variant.
            (_, Dynamic::Variant(_, Some(contents))) => *contents,
            (Shape::Unit | Shape::Struct(_), Dynamic::Map(all)) if all.is_empty() => {
                Dynamic::Struct(Vec::new())
            }
            (_, part) => part,
        })
    })
}

fn to_dynamic(object: &Bound<'_, PyAny>, depth: u32) -> Result<Dynamic, Unfit> {
    static ENUM: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let (py, unfit) = (object.py(), |why| Unfit { why, path: String::new() });
    let depth = depth.checked_sub(1).ok_or_else(|| unfit("it nests too deeply".into()))?;
    let elements = || {
        let element = |(index, it): (usize, PyResult<_>)| {
            to_dynamic(&it?, depth).map_err(|why| why.at(format_args!("[{index}]")))
        };
        object.try_iter()?.enumerate().map(element).collect::<Result<Vec<_>, _>>()
    };
    Ok(if object.is_none() {
        Dynamic::Null
    } else if let Ok(value) = object.cast::<PyBool>() {
        Dynamic::Bool(value.is_true())
    } else if object.is_exact_instance_of::<PyInt>() {
        integer(object)?
    } else if let Ok(value) = object.cast::<PyFloat>() {
        Dynamic::F64(value.value())
    } else if let Ok(text) = object.cast_exact::<PyString>() {
        Dynamic::Str(text.to_str()?.into())
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Dynamic::Numbers(Shape::U8, shared(bytes.clone()))
    } else if let Ok(entries) = object.cast::<PyDict>() {
        // Converting a value may run code that changes the dict, so this goes over a copy.
        let entry = |entry: Bound<'_, PyAny>| {
            let (key, value) = entry.extract::<(Bound<'_, PyAny>, Bound<'_, PyAny>)>()?;
            let both = to_dynamic(&key, depth).and_then(|it| Ok((it, to_dynamic(&value, depth)?)));
            both.map_err(|why| why.at(format_args!(".{key}")))
        };
        Dynamic::Map(entries.items().iter().map(entry).collect::<Result<_, _>>()?)
    } else if object.is_exact_instance_of::<PyTuple>() || object.is_instance_of::<PyList>() {
        Dynamic::Seq(elements()?)
    } else if let Ok(remote) = object.cast::<RemoteBulk>() {
        Dynamic::RemoteBulk(remote.get().0.clone().into())
    } else if let Ok(exposure) = object.cast::<Exposure>() {
        Dynamic::RemoteBulk(exposure.get().remote().0.into())
    } else if object.is_instance(ENUM.import(py, "enum", "Enum")?)? {
        Dynamic::Variant(object.getattr(intern!(py, "name"))?.extract()?, None)
    } else if let Some(names) = field_names(object)? {
        Dynamic::Variant(
            object.get_type().name()?.extract()?,
            Some(fields(object, names, depth)?.into()),
        )
    } else if let Ok(text) = object.cast::<PyString>() {
        Dynamic::Str(text.to_str()?.into())
    } else if object.is_instance_of::<PyInt>() {
        integer(object)?
    } else if object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PySet>()
        || object.is_instance_of::<PyFrozenSet>()
    {
        Dynamic::Seq(elements()?)
    } else if let Ok(view) = PyMemoryView::from(object) {
        match numbers(&view)? {
            Some(numbers) => numbers,
            // NumPy knows more formats than a `memoryview` does.
            None => {
                let array = if object.hasattr("tolist")? { object } else { view.as_any() };
                to_dynamic(&array.call_method0("tolist")?, depth)?
            }
        }
    } else {
        return Err(unfit(format!("a `{}` cannot be sent", object.get_type().name()?)));
    })
}

fn integer(object: &Bound<'_, PyAny>) -> PyResult<Dynamic> {
    let wide =
        |_| object.extract().map(Dynamic::Int).or_else(|_| object.extract().map(Dynamic::U128));
    object.extract::<i64>().map(|value| Dynamic::Int(value.into())).or_else(wide)
}

fn shared(bytes: Bound<'_, PyBytes>) -> Bytes {
    bytes::Bytes::from_owner(PyBackedBytes::from(bytes)).into()
}

/// A copy of an array that has one dimension, and numbers as they travel.
fn numbers(view: &Bound<'_, PyMemoryView>) -> PyResult<Option<Dynamic>> {
    use ElementType::{Float, SignedInteger, UnsignedInteger};
    if view.getattr(intern!(view.py(), "ndim"))?.extract::<usize>()? != 1 {
        return Ok(None);
    }
    let format = PyUntypedBuffer::get(view)?.format().to_owned();
    let shape = match ElementType::from_format(&format) {
        _ if matches!(format.to_bytes(), [b'>' | b'!', ..]) => return Ok(None),
        UnsignedInteger { bytes: 1 } => Shape::U8,
        UnsignedInteger { bytes: 2 } => Shape::U16,
        UnsignedInteger { bytes: 4 } => Shape::U32,
        UnsignedInteger { bytes: 8 } => Shape::U64,
        SignedInteger { bytes: 1 } => Shape::I8,
        SignedInteger { bytes: 2 } => Shape::I16,
        SignedInteger { bytes: 4 } => Shape::I32,
        SignedInteger { bytes: 8 } => Shape::I64,
        Float { bytes: 4 } => Shape::F32,
        Float { bytes: 8 } => Shape::F64,
        _ => return Ok(None),
    };
    Ok(Some(Dynamic::Numbers(shape, shared(view.call_method0("tobytes")?.cast_into()?))))
}

/// Those of a dataclass or a named tuple.
fn field_names(object: &Bound<'_, PyAny>) -> PyResult<Option<Vec<String>>> {
    static NAMES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    NAMES
        .import(object.py(), "caloris._shapes", "field_names")?
        .call1((object.get_type(),))?
        .extract()
}

/// Fields that are named `_0`, `_1` and so on stand for those that Rust only numbers.
fn fields(object: &Bound<'_, PyAny>, names: Vec<String>, depth: u32) -> Result<Dynamic, Unfit> {
    let field = |name: &String| {
        to_dynamic(&object.getattr(name)?, depth).map_err(|why| why.at(format_args!(".{name}")))
    };
    let mut values = names.iter().map(field).collect::<Result<Vec<_>, _>>()?;
    Ok(match &names[..] {
        [only] if only == "_0" => values.remove(0),
        [first, ..] if first == "_0" => Dynamic::Tuple(values),
        _ => Dynamic::Struct(names.into_iter().zip(values).collect()),
    })
}

/// Bytes are copied, so that a forked child can read them too.
pub fn to_python(py: Python<'_>, value: Dynamic) -> PyResult<Bound<'_, PyAny>> {
    let all =
        |parts: Vec<_>| parts.into_iter().map(|it| to_python(py, it)).collect::<PyResult<Vec<_>>>();
    match value {
        Dynamic::Null => Ok(py.None().into_bound(py)),
        Dynamic::Some(inside) => to_python(py, *inside),
        Dynamic::Bool(value) => value.into_bound_py_any(py),
        Dynamic::Int(value) if let Ok(short) = i64::try_from(value) => short.into_bound_py_any(py),
        Dynamic::Int(value) => value.into_bound_py_any(py),
        Dynamic::U128(value) => value.into_bound_py_any(py),
        Dynamic::F32(value) => value.into_bound_py_any(py),
        Dynamic::F64(value) => value.into_bound_py_any(py),
        Dynamic::Str(text) | Dynamic::Variant(text, None) => text.into_bound_py_any(py),
        Dynamic::Numbers(Shape::U8, bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Dynamic::Numbers(shape, bytes) => {
            let list = PyList::empty(py);
            Dynamic::numbers(&shape, &bytes).try_for_each(|it| list.append(to_python(py, it)?))?;
            Ok(list.into_any())
        }
        Dynamic::Seq(parts) => all(parts)?.into_bound_py_any(py),
        Dynamic::Tuple(parts) => PyTuple::new(py, all(parts)?).map(Bound::into_any),
        Dynamic::Map(entries) => {
            let (keys, values) = entries.into_iter().unzip();
            let pairs = Vec::from_iter(all(keys)?.into_iter().zip(all(values)?));
            // Keys that Python cannot hash leave it a list of pairs.
            let pairs = pairs.into_bound_py_any(py)?;
            Ok(PyDict::from_sequence(&pairs).map_or(pairs, Bound::into_any))
        }
        Dynamic::Struct(fields) => {
            let dict = PyDict::new(py);
            fields
                .into_iter()
                .try_for_each(|(name, it)| dict.set_item(name, to_python(py, it)?))?;
            Ok(dict.into_any())
        }
        Dynamic::Variant(name, Some(contents)) => {
            to_python(py, Dynamic::Struct(vec![(name, *contents)]))
        }
        Dynamic::RemoteBulk(remote) => RemoteBulk(*remote).into_bound_py_any(py),
        other => Err(pyo3::exceptions::PyTypeError::new_err(format!("cannot convert {other:?}"))),
    }
}
