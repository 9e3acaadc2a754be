"""What the tests of broken checkpoints share."""

import warnings

import pytest
from synthetic import LAYER

import cumoe

STRANGERS = [None, True, -1, 0, 3, 2**24, 2**64, 0.5, float("nan"), "", "F32", "a\nb", [], [[]], {}]


def assert_refused(source, kind, *phrases, layer=LAYER, **keywords):
    with pytest.raises(kind) as caught:
        cumoe.load(source, layer, **keywords)
    message = str(caught.value)
    assert "\n" not in message
    assert len(message) <= 1000
    assert [phrase for phrase in phrases if phrase not in message] == [], message


def count_refusals(path, contents, check=lambda: None):
    """Load with each of `contents` in the file `path`, and `check` those that load.

    Any error must be ours: one line, which names the checkpoint. No warning may come before it.
    """
    messages = []
    for content in contents:
        path.write_bytes(content)
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                cumoe.load(path.parent, LAYER)
        except (ValueError, OSError) as error:
            messages.append(str(error))
        else:
            check()
    assert [m for m in messages if str(path.parent) not in m or not m.isprintable()] == []
    return len(messages)


def mutated(value, rng):
    """A JSON value with one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        near = [value - 1, value + 1, 2 * value, value // 2] * 3 if type(value) is int else []
        return rng.choice(STRANGERS + near)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value
