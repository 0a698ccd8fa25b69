"""One run of `ortserve predict`, from its checks to its summary."""

import asyncio
import contextlib
import dataclasses
import signal
from collections.abc import Iterator
from pathlib import Path

import uvloop
from msgspec.structs import replace

from ortserve.app.bulk import stored
from ortserve.app.bulk.backend import Backend, Description
from ortserve.app.bulk.columns import Columns
from ortserve.app.bulk.flow import Flow, check_names
from ortserve.app.bulk.inputs import check_input, file_kind, open_folder, open_source, reading
from ortserve.app.bulk.inputs.window import RowSource, Window
from ortserve.app.bulk.job import BulkJob, shards_beside
from ortserve.app.bulk.outputs import format_of
from ortserve.app.bulk.outputs.format import ERROR, Chunk
from ortserve.app.bulk.pace import Pace
from ortserve.app.bulk.progress import STATE, PartialOutput, claim, writing
from ortserve.app.bulk.questions import expected_names, question_for
from ortserve.app.bulk.questions.rows import RowQuestion
from ortserve.app.bulk.questions.tensors import TensorQuestion
from ortserve.app.bulk.report import Report, say
from ortserve.app.bulk.stored import Identity, Receipt, State
from ortserve.app.errors import RequestError, UserError
from ortserve.app.protocol.wording import listed


def run(job: BulkJob) -> None:
    _check(job)
    with claim(job.destination) as folder:
        # A shard may prove to be this very run's, and so may an output beside its progress.
        if not job.shard and not (folder / STATE).exists():
            _refuse_to_overwrite(job)
        uvloop.run(BulkRun(job, folder).to_the_end())


def _check(job: BulkJob) -> None:
    check_input(job)
    format_of(job.output)
    if job.output.exists() and job.output.samefile(job.input):
        raise UserError("--output is the input file")
    if job.output.suffix.lower() == ".npy" and (job.keep or job.record_errors):
        raise UserError(
            "an .npy file has no place for --keep or --on-error record; write another format"
        )
    if job.url and (job.device, job.workers, job.precision) != ("auto", None, "fp32"):
        raise UserError("with --url, the server decides --device, --workers and --precision")


def _refuse_to_overwrite(job: BulkJob) -> None:
    if job.destination.exists() and not job.overwrite:
        raise UserError(f"{job.destination} exists. Pass --overwrite to replace it")


class BulkRun:
    def __init__(self, job: BulkJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._form = format_of(job.output, record_errors=job.record_errors)
        self._stamp = self._input_stamp()
        self._progress: PartialOutput | None = None

    async def to_the_end(self) -> None:
        task = asyncio.create_task(self._start())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            raise UserError(f"interrupted{self._what_is_kept()}") from None
        except (UserError, RequestError) as error:
            raise UserError(f"{error}{self._what_is_kept()}") from None

    async def _start(self) -> None:
        job = self._job
        hashing = asyncio.create_task(asyncio.to_thread(self._input_digest))
        try:
            async with self._backend() as backend:
                digest = await hashing
                if backend.description.hears and file_kind(job, hears=True) != file_kind(job):
                    digest = await asyncio.to_thread(self._input_digest, hears=True)
                identity = Identity(
                    input=digest,
                    model=backend.description.digest,
                    files=backend.description.files,
                    revision=backend.description.revision,
                    options=job.decisive_options(),
                )
                await self._predict(backend, identity)
        finally:
            hashing.cancel()

    def _backend(self) -> contextlib.AbstractAsyncContextManager[Backend]:
        if self._job.url:
            from ortserve.app.bulk.remote import remote_backend

            return remote_backend(self._job)
        from ortserve.app.bulk.local import local_backend

        return local_backend(self._job)

    async def _predict(self, backend: Backend, identity: Identity) -> None:
        job = self._job
        if await asyncio.to_thread(self._began_as_tensors, backend.description, identity):
            backend.description = dataclasses.replace(backend.description, task="tensors")
        source, flow = await asyncio.to_thread(self._plan, backend)
        if isinstance(flow.question, TensorQuestion):
            identity = replace(identity, as_tensors=backend.description.as_tensors)
        if await asyncio.to_thread(self._is_finished_shard, identity):
            say(f"{job.destination} is already finished")
            return
        span = job.shard.span(source.rows) if job.shard else range(source.rows)
        progress = await asyncio.to_thread(self._resume, identity)
        report = Report(progress.state.rows, len(span))

        def append(chunk: Chunk) -> None:
            progress.append(chunk)
            report.advance(chunk.rows)

        with report.showing():
            await flow.run(self._windows(source, span[progress.state.rows :], flow), append)
            if not progress.state.layout and not span:
                progress.append(flow.no_rows())
            await asyncio.to_thread(progress.finish, job.shard)
        self._progress = None
        say(report.summary(job.destination, progress.state.errors))

    def _began_as_tensors(self, model: Description, identity: Identity) -> bool:
        """Such a run goes on with tensors, whatever the task would make of its columns."""
        job = self._job
        if job.overwrite or not model.as_tensors or model.as_tensors[1] == model.files:
            return False
        shards = shards_beside(job.output) if job.shard else []
        records: list[State | Receipt | None] = []
        # A damaged record is reported by the run that it belongs to.
        with contextlib.suppress(UserError, OSError):
            records.append(stored.load(self._folder / STATE, State))
            records += (stored.load(stored.receipt_path(path), Receipt) for path in shards)
        ours = replace(identity, as_tensors=model.as_tensors)
        began = [each.identity for each in records if each and not each.identity.difference(ours)]
        return any(each.as_tensors or each.files == model.as_tensors[1] for each in began)

    def _plan(self, backend: Backend) -> tuple[RowSource, Flow]:
        job, model = self._job, backend.description
        source = open_source(job, expected_names(model, job), model.hears)
        for note in source.notes:
            say(f"{job.input}: {note}")
        with reading(job):
            columns = Columns(source, job)
            question = question_for(backend, columns, job)
        for name, sources in question.mapping.items():
            several = "columns, in this order:" if len(sources) > 1 else "column"
            say(f"Input {name!r} <- {several} {listed(sources)}")
            if len(sources) > 1 and not job.columns:
                say("That is the file's order. If the model's is another, give it with --columns")
        # Only its results tell what a row's outputs are named.
        if not isinstance(question, RowQuestion):
            check_names([*columns.kept, *question.nothing, *[ERROR] * job.record_errors])
        flow = Flow(
            question=question,
            form=self._form,
            kept=columns.kept,
            record_errors=job.record_errors,
            pace=Pace(model.windows, model.least_rows),
            windows_in_flight=model.windows,
        )
        return source, flow

    def _resume(self, identity: Identity) -> PartialOutput:
        job = self._job
        progress = PartialOutput(
            self._folder, job.destination, self._form, identity, overwrite=job.overwrite
        )
        if not progress.is_published:
            _refuse_to_overwrite(job)
        if progress.state.rows:
            say(f"Resuming after {progress.state.rows:,} finished rows")
        self._progress = progress
        return progress

    def _windows(self, source: RowSource, span: range, flow: Flow) -> Iterator[Window]:
        if not span:
            return
        fed = (column for columns in flow.question.mapping.values() for column in columns)
        names = list(dict.fromkeys([*fed, *flow.kept.values()]))
        with reading(self._job):
            try:
                for window in source.read(span, names, flow.pace.limit):
                    self._check_input_is_unchanged()
                    yield window
            except Exception:
                self._check_input_is_unchanged()
                raise
        self._check_input_is_unchanged()

    def _is_finished_shard(self, identity: Identity) -> bool:
        job = self._job
        if not job.shard or job.overwrite or not job.destination.exists():
            return False
        with writing(job.destination):
            receipt = stored.load(stored.receipt_path(job.destination), Receipt)
            if receipt and (difference := receipt.identity.difference(identity)):
                raise UserError(
                    f"{job.destination} comes from {difference}. Pass --overwrite to replace it"
                )
            if receipt is None or receipt.sha256 != stored.digest(job.destination):
                _refuse_to_overwrite(job)
        # A state here means a kill before tidying up, which resuming completes.
        return not (self._folder / STATE).exists()

    def _input_digest(self, hears: bool = False) -> str:
        with reading(self._job):
            path = self._job.input
            return open_folder(self._job, hears).digest() if path.is_dir() else stored.digest(path)

    def _input_stamp(self) -> tuple[int, ...]:
        # A folder's files are checked one by one, and the output may lie beside them.
        if self._job.input.is_dir():
            return ()
        with reading(self._job):
            status = self._job.input.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check_input_is_unchanged(self) -> None:
        if self._input_stamp() != self._stamp:
            raise UserError(f"{self._job.input} changed while it was being read")

    def _what_is_kept(self) -> str:
        if not self._progress or not self._progress.state.rows:
            return ""
        return f". Finished rows ({self._progress.state.rows:,}) are kept in {self._folder}"
