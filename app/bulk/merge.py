"""Joins shards, after their receipts prove that they are all the parts of one run."""

from collections.abc import Sequence
from pathlib import Path

from ortserve.app.bulk import stored
from ortserve.app.bulk.job import shards_beside
from ortserve.app.bulk.outputs import format_of
from ortserve.app.bulk.progress import claim, publish, writing
from ortserve.app.bulk.stored import Receipt
from ortserve.app.errors import UserError


def merge_shards(paths: Sequence[Path], output: Path, *, overwrite: bool) -> str:
    """Returns the closing summary."""
    form = format_of(output)
    with claim(output) as folder, writing(output):
        if output.exists() and not overwrite:
            raise UserError(f"{output} exists. Pass --overwrite to replace it")
        # A shell pattern that matches the shards easily matches what lies beside them.
        named = [path for path in paths if path.suffix not in (".receipt", ".partial")]
        shards = _in_order(named or shards_beside(output), output)
        filled = [path for path, receipt in shards if receipt.rows]
        form.join(filled or [shards[0][0]], folder / "whole")
        publish(folder / "whole", output)
    rows, errors = sum(r.rows for _, r in shards), sum(r.errors for _, r in shards)
    recorded = f", {errors:,} of them errors" if errors else ""
    return f"Wrote {output}: {rows:,} rows from {len(shards)} shards{recorded}"


def _in_order(paths: Sequence[Path], output: Path) -> list[tuple[Path, Receipt]]:
    if not paths:
        raise UserError(f"no finished shard of {output} lies beside it; name the shards to merge")
    shards = sorted(((path, _receipt(path, output)) for path in paths), key=lambda s: s[1].index)
    # Each is compared with one that knows all the model's files, if there is one.
    first, expected = min(shards, key=lambda shard: shard[1].identity.files is None)
    found: dict[int, Path] = {}
    for path, receipt in shards:
        if difference := receipt.identity.difference(expected.identity):
            raise UserError(f"{path} does not belong with {first}: it comes from {difference}")
        if receipt.count != expected.count:
            raise UserError(
                f"{path} is one of {receipt.count} shards, and {first} one of {expected.count}"
            )
        if receipt.index in found:
            raise UserError(f"{found[receipt.index]} and {path} are both shard {receipt.index}")
        found[receipt.index] = path
    if absent := expected.count - len(found):
        some = (i for i in range(min(expected.count, len(found) + 10)) if i not in found)
        listed = ", ".join(f"{index}/{expected.count}" for index in some)
        raise UserError(f"missing or unfinished shards ({absent}): {listed}")
    for path, receipt in shards:
        if stored.digest(path) != receipt.sha256:
            raise UserError(f"{path} has changed since it was written; run that shard again")
    return shards


def _receipt(path: Path, output: Path) -> Receipt:
    if not path.is_file():
        raise UserError(f"the shard {path} does not exist")
    if path.resolve() == output.resolve():
        raise UserError(f"{path} is both a shard and the output")
    receipt = stored.load(stored.receipt_path(path), Receipt)
    if receipt is None:
        raise UserError(
            f"{path} has no {stored.receipt_path(path).name} beside it. `predict --shard` writes"
            " both, and they must be copied together"
        )
    if type(format_of(path)) is not type(format_of(output)):
        raise UserError(f"{path} is not in the format of {output}")
    return receipt
