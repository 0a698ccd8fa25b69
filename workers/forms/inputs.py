"""The inputs on which the forms of a graph are judged and timed: as real as can be had."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ortserve.workers.expected import expected_shapes
from ortserve.workers.forms import prose, speech
from ortserve.workers.ipc.load_spec import PIXELS, TEXTS, LoadSpec
from ortserve.workers.ipc.samples import is_mask, make_inputs, make_shapes, make_values
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits, Padding
from ortserve.workers.ipc.weights import file_digest, stamp
from ortserve.workers.plain import pad
from ortserve.workers.runner import Device
from ortserve.workers.study.probe import example_of, read_sample, shapes_of, take_rows

_TIMED_BATCH = {"cpu": (4, 32), "cuda": (32, 128)}
# Three sessions are open at once, so the timed batch takes this part of what a batch may.
_SHARE_OF_MEMORY = 4
# The CPU that gives the right answers is far slower than a GPU.
_JUDGED_ROWS, _MOST_ROWS = 4, 64
_LONGEST_TEXT = 512
_TOKENS = "input_ids"
_TEXT_NAMES = _TOKENS, "attention_mask", "token_type_ids", "position_ids"
_TEXT_INPUTS = set(_TEXT_NAMES)
_SOUND = "input_values"
_RANDOM, _SPEECH = "random inputs", "real speech"


@dataclass(frozen=True)
class TrialInputs:
    about: str
    judged: list[Tensors]
    timed: Tensors
    # They are the operator's own.
    sampled: bool = False


def trial_inputs(traits: ModelTraits, load_spec: LoadSpec, device: Device) -> TrialInputs:
    real = real_inputs(traits, load_spec)
    if load_spec.declared.sample or traits.value_dependent or real.about == _SPEECH:
        return real
    random = _random(traits, load_spec, device)
    if load_spec.precision == "int8":
        # Random values would exaggerate its error.
        padded = [_padded(real.judged[0], traits.padding)] if traits.padding else []
        return TrialInputs(real.about, real.judged + padded, random.timed, real.sampled)
    if real.about == random.about:
        return random
    judged = [*real.judged[:_JUDGED_ROWS], real.judged[-1], *random.judged]
    return TrialInputs("real and random inputs", judged, random.timed, real.sampled)


def inputs_key(load_spec: LoadSpec) -> tuple[object, ...]:
    """What decides the real inputs. A `sample` keeps its name when it is edited."""
    sample = load_spec.declared.sample
    content = sample and file_digest(Path(sample), stamp(Path(sample)))
    return load_spec.samples, content, bool(load_spec.tokenizer)


def real_inputs(traits: ModelTraits, load_spec: LoadSpec) -> TrialInputs:
    """A request for each row, since one scale, or one average, would hide a row that is wrong."""
    names, sampled = {spec.name for spec in traits.inputs}, True
    if load_spec.samples:
        with np.load(load_spec.samples) as file:
            arrays = dict(file)
        if TEXTS in arrays:
            rows = _tokenized(arrays[TEXTS].tolist(), traits, load_spec)
        else:
            rows = _by_row(arrays, names)
        about = f"{len(rows)} samples"
    elif load_spec.declared.sample:
        whole = read_sample(load_spec.declared.sample, traits)
        count = traits.measure(shapes_of(whole))[0]
        rows = [take_rows(traits, whole, [n]) for n in range(count)] if count > 1 else [whole]
        return TrialInputs("the sample", rows[:_MOST_ROWS], whole, sampled)
    elif traits.value_dependent:
        # On any values but those that the study ran, it might never finish.
        if not traits.example_shapes:
            raise ValueError("random inputs cannot run the model; name a `sample` in model.yaml")
        rows, about, sampled = [example_of(traits)], "the study's example", False
    elif load_spec.tokenizer and _TOKENS in names and names <= _TEXT_INPUTS:
        rows = _tokenized([[text] for text in (*prose.TEXTS, prose.WHOLE)], traits, load_spec)
        about, sampled = f"{len(rows)} texts", False
    elif sounds := _heard(traits):
        rows, about, sampled = sounds, _SPEECH, False
    else:
        rows, about = _made_up(traits, load_spec)
        sampled = False
    return TrialInputs(about, rows, rows[0], sampled)


def _padded(row: Tensors, padding: Padding) -> Tensors:
    length, axes = padding.length(row), padding.input_axes
    shorter = {n: row[n].take(range(length // 2 + 1), axis) for n, axis in axes.items() if n in row}
    return row | {n: pad([array], axes[n], length, len(array)) for n, array in shorter.items()}


def _by_row(arrays: Tensors, names: set[str]) -> list[Tensors]:
    rows: dict[str, Tensors] = {}
    for key, array in arrays.items():
        row, _, name = key.partition("/")
        if name in names:
            rows.setdefault(row, {})[name] = (
                array.astype(object) if array.dtype.kind == "U" else array
            )
    return list(rows.values())


def _tokenized(texts: list[list[str]], traits: ModelTraits, load_spec: LoadSpec) -> list[Tensors]:
    assert load_spec.tokenizer
    specs = {spec.name: spec for spec in traits.inputs}
    fixed = (specs[_TOKENS].shape or [None])[-1]
    longest = min(traits.max_length or _LONGEST_TEXT, _LONGEST_TEXT)
    tokenizer = prose.open_tokenizer(
        load_spec.tokenizer, fixed if isinstance(fixed, int) else longest
    )
    if isinstance(fixed, int):
        tokenizer.enable_padding(length=fixed)
    rows = []
    for encoding in (tokenizer.encode(*text) for text in texts):
        values = encoding.ids, encoding.attention_mask, encoding.type_ids, range(len(encoding))
        given = dict(zip(_TEXT_NAMES, values, strict=True))
        rows.append(
            {n: np.array([given[n]], DTYPES[s.datatype]) for n, s in specs.items() if n in given}
        )
    return rows


def _heard(traits: ModelTraits) -> list[Tensors]:
    """For a model such as wav2vec2, which takes any number of samples, with a variance of 1."""
    specs = {spec.name: spec for spec in traits.inputs}
    free = _SOUND in specs and isinstance((specs[_SOUND].shape or [0])[-1], str)
    if not free or specs.keys() - {_SOUND, "attention_mask"}:
        return []
    short, long = speech.recordings()
    rows = [{_SOUND: each[None] / each.std()} for each in (short, long[: len(short)])]
    return [
        {
            n: row.get(n, np.ones_like(row[_SOUND])).astype(DTYPES[s.datatype])
            for n, s in specs.items()
        }
        for row in rows
    ]


def _made_up(traits: ModelTraits, load_spec: LoadSpec) -> tuple[list[Tensors], str]:
    rng, about = np.random.default_rng(0), _RANDOM
    usual = make_shapes(traits, 1, min(32, traits.max_length or 32) if traits.padding else None)
    shapes = next(iter(expected_shapes(traits, load_spec)), usual)
    specs = {spec.name: spec for spec in traits.inputs}
    rows = [{n: make_values(specs[n], s, traits, rng) for n, s in shapes.items()} for _ in range(8)]
    for name, array in (each for row in rows for each in row.items()):
        if name == PIXELS or (array.ndim == 4 and array.shape[1] == 3 and array.dtype.kind == "f"):
            about = "drawn pictures"
            picture = array[0] if name == PIXELS else array[0].transpose(1, 2, 0)
            drawn = _draw(np.array(picture.shape[:2]), rng)
            picture[...] = drawn * 255 if name == PIXELS else drawn * 4 - 2
    return rows, about


def _draw(sides: Array, rng: np.random.Generator) -> Array:
    """Overlapping patches have the edges and the flat parts of photographs, which noise lacks."""
    picture = np.zeros((*sides, 3))
    for share in np.geomspace(1, 0.01, 400):
        centre, half = rng.random(2) * sides, share * sides
        (top, left), (bottom, right) = np.array([centre - half, centre + half + 1], int).clip(0)
        picture[top:bottom, left:right] = (rng.random() + rng.random(3)) / 2
    return picture


def _random(traits: ModelTraits, load_spec: LoadSpec, device: Device) -> TrialInputs:
    """With a mask, also small batches whose masks end, and start, with zeros."""
    rng, specs = np.random.default_rng(0x0F0E), {spec.name: spec for spec in traits.inputs}
    rows, length = _TIMED_BATCH[device.kind]
    length = min(length, traits.max_length or length, traits.max_units)
    usual = make_shapes(traits, 1, length if traits.padding else None)
    row = next(iter(expected_shapes(traits, load_spec)), usual)
    rows = max(1, min(rows, traits.max_units // _SHARE_OF_MEMORY // traits.measure(row)[1]))
    shapes = make_shapes(replace(traits, example_shapes=row), rows, None)
    timed = {name: make_values(specs[name], shape, traits, rng) for name, shape in shapes.items()}
    first = list(range(min(rows, _JUDGED_ROWS)))
    judged = [take_rows(traits, timed, first) if traits.independent_rows else timed]
    if masks := [spec.name for spec in traits.inputs if is_mask(spec) and spec.name in timed]:
        small = min(length, 11) if traits.padding else None
        left, right = (make_inputs(traits, 3, small, rng, left_padded=True) for _ in range(2))
        judged += [right | {name: np.flip(right[name]).copy() for name in masks}, left]
    return TrialInputs(_RANDOM, judged, timed)
