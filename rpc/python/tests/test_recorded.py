"""The public names. Lines are only ever added to `api.txt`."""

import inspect
import pathlib

import caloris


def signature(thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    return str(inspect.Signature([it.replace(annotation=it.empty) for it in parameters]))


def listing():
    for name in caloris.__all__:
        thing = getattr(caloris, name)
        yield name + (signature(thing) if inspect.isfunction(thing) else "")
        for base in getattr(thing, "__mro__", ()):
            if base.__module__.startswith("caloris"):
                for member in {**vars(base), **inspect.get_annotations(base)}:
                    if not member.startswith("_"):
                        yield f"{name}.{member}{signature(getattr(base, member, None))}"


def test_the_api_is_as_recorded():
    recorded = pathlib.Path(__file__).with_name("api.txt").read_text().splitlines()
    assert sorted(set(listing())) == recorded
