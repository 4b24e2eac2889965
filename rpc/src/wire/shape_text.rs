//! Shapes for people to read.

use std::fmt::{self, Formatter};

use caloris_fabric::Printable;

use super::{Member, Shape};

/// A tuple of so many equal parts is shown as an array.
const SHORTEST_ARRAY: usize = 4;

struct Printer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    /// The types that enclose what is being printed.
    names: Vec<&'a str>,
    indent: usize,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Printer { f, names: Vec::new(), indent: 0 }.shape(self)
    }
}

impl<'a> Printer<'a, '_> {
    fn shape(&mut self, shape: &'a Shape) -> fmt::Result {
        match shape {
            _ if shape.is_remote_bulk() => self.f.write_str("RemoteBulk"),
            Shape::Unit => self.f.write_str("()"),
            Shape::Str => self.f.write_str("String"),
            Shape::Option(inner) => self.list("Option<", [&**inner], ">"),
            Shape::Seq(inner) if **inner == Shape::U8 => self.f.write_str("Bytes"),
            Shape::Seq(inner) => self.list("Vec<", [&**inner], ">"),
            Shape::Map(key, value) => self.list("Map<", [&**key, value], ">"),
            Shape::Tuple(parts)
                if parts.len() >= SHORTEST_ARRAY && parts.iter().all(|it| *it == parts[0]) =>
            {
                self.list("[", [&parts[0]], &format!("; {}]", parts.len()))
            }
            Shape::Tuple(parts) => self.list("(", parts, ")"),
            Shape::Struct(fields) => {
                self.members(fields, |this, shape| this.list(": ", [shape], ""))
            }
            Shape::Enum(variants) => self.members(variants, Self::contents),
            Shape::Named(name, inner) => {
                let keyword = if let Shape::Enum(_) = **inner { "enum " } else { "" };
                write!(self.f, "{keyword}{}", Printable(name))?;
                self.names.push(name);
                self.contents(inner)?;
                self.names.pop();
                Ok(())
            }
            Shape::Recursion(levels) => {
                let name = self.names.iter().rev().nth(*levels as usize);
                write!(self.f, "{}", Printable(name.unwrap_or(&"Self")))
            }
            leaf => self.f.write_str(leaf.kind()),
        }
    }

    /// What follows the name of a type or a variant.
    fn contents(&mut self, shape: &'a Shape) -> fmt::Result {
        match shape {
            Shape::Unit => Ok(()),
            Shape::Tuple(parts) => self.list("(", parts, ")"),
            Shape::Struct(_) | Shape::Enum(_) => self.list(" ", [shape], ""),
            _ => self.list("(", [shape], ")"),
        }
    }

    fn list(
        &mut self,
        open: &str,
        parts: impl IntoIterator<Item = &'a Shape>,
        close: &str,
    ) -> fmt::Result {
        self.f.write_str(open)?;
        for (index, part) in parts.into_iter().enumerate() {
            self.f.write_str(if index == 0 { "" } else { ", " })?;
            self.shape(part)?;
        }
        self.f.write_str(close)
    }

    fn members(
        &mut self,
        members: &'a [Member],
        contents: fn(&mut Self, &'a Shape) -> fmt::Result,
    ) -> fmt::Result {
        self.f.write_str("{")?;
        self.indent += 4;
        for (index, member) in members.iter().enumerate() {
            self.f.write_str(if index == 0 { "" } else { "," })?;
            self.space()?;
            write!(self.f, "{}", Printable(member.names().collect::<Vec<_>>().join(" | ")))?;
            contents(self, &member.shape)?;
        }
        self.indent -= 4;
        self.space()?;
        self.f.write_str("}")
    }

    fn space(&mut self) -> fmt::Result {
        match self.f.alternate() {
            true => write!(self.f, "\n{:1$}", "", self.indent),
            false => self.f.write_str(" "),
        }
    }
}
