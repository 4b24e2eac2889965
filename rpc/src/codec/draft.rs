//! A shape while it is being traced.

use super::Names;
use super::layout::Layout;
use crate::wire::{Member, Shape};

#[derive(Default)]
pub(super) enum Draft {
    #[default]
    Unexplored,
    Done(Shape),
    Node(Container, Vec<Draft>),
}

pub(super) enum Container {
    Option,
    Seq,
    Map,
    Tuple,
    /// With the names of each field, its own first.
    Struct(Vec<Vec<&'static str>>),
    /// If there are aliases among the names, the layout knows whose they are.
    Enum(Names, Option<&'static Layout>),
    Named(&'static str),
}

pub(super) fn one_name_each(names: Names) -> Vec<Vec<&'static str>> {
    names.iter().map(|name| vec![*name]).collect()
}

impl Draft {
    pub fn is_explored(&self) -> bool {
        match self {
            Self::Unexplored => false,
            Self::Done(_) => true,
            Self::Node(_, children) => children.iter().all(Self::is_explored),
        }
    }

    /// For one that [is explored](Self::is_explored).
    pub fn finish(self) -> Shape {
        let (container, children) = match self {
            Self::Unexplored => unreachable!("the caller checked"),
            Self::Done(shape) => return shape,
            Self::Node(container, children) => (container, children),
        };
        let mut shapes = children.into_iter().map(Self::finish);
        let mut next = || shapes.next().expect("each container has its number of children");
        let member = |names: Vec<&str>, shape| Member {
            aliases: names[1..].iter().map(|alias| alias.to_string()).collect(),
            ..Member::new(names[0], shape)
        };
        match container {
            Container::Option => Shape::Option(next().into()),
            Container::Seq => Shape::Seq(next().into()),
            Container::Map => Shape::Map(next().into(), next().into()),
            Container::Named(name) => Shape::Named(name.into(), next().into()),
            Container::Struct(all) => {
                Shape::Struct(all.into_iter().map(|names| member(names, next())).collect())
            }
            Container::Enum(names, layout) => {
                let all =
                    layout.map_or_else(|| one_name_each(names), |it| it.numbering.variants(names));
                Shape::Enum(all.into_iter().map(|names| member(names, next())).collect())
            }
            Container::Tuple => Shape::Tuple(shapes.collect()),
        }
    }
}
