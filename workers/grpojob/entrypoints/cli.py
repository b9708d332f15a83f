"""The `grpojob` command line. Commands import their dependencies lazily, so that `--help` starts quickly."""

import asyncio
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from grpojob_api.spec.job import GRPOJob

app = typer.Typer(
    help="Train a language model with GRPO from one manifest.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ManifestArgument = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="A GRPOJob manifest.")]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Override a field under spec, as in trainer.steps=5."),
]
PodAddressOption = Annotated[str, typer.Option(envvar="POD_IP")]
_URL_SCHEME = re.compile(r"[a-zA-Z][-+.:\w]*:(/|$)")  # `Path` has collapsed the double slash


@contextmanager
def _handle_job_errors() -> Iterator[None]:
    """Print a `JobError` from the block as one message, without a traceback, and exit with its code."""
    from grpojob.errors import JobError, JobTimeoutError
    from grpojob.utils.redaction import sanitize_text

    try:
        yield
    except JobError as error:
        print(sanitize_text(f"grpojob: {error}"), file=sys.stderr, flush=True)
        if isinstance(error, JobTimeoutError):  # a normal exit would join the blocked thread
            os._exit(error.exit_code)
        raise typer.Exit(error.exit_code) from None


@contextmanager
def _open_job(
    manifest_path: Path, overrides: Sequence[str] | None, *, change_directory: bool = True
) -> Iterator["GRPOJob"]:
    """Load the manifest, register its secrets for redaction, and handle the job errors of the block.

    With `change_directory`, the manifest's directory becomes the working directory, and so the base of relative paths.
    """
    from grpojob.entrypoints.manifest import load_manifest
    from grpojob.utils.redaction import find_manifest_secrets, register_secrets

    with _handle_job_errors():
        job = load_manifest(manifest_path, overrides or ())
        register_secrets(find_manifest_secrets(job.spec.to_wire()))
        if change_directory:
            os.chdir(manifest_path.absolute().parent)
        yield job


def _parse_output_directory(path: Path) -> Path:
    """Return `path` with `~` expanded. Raise `UserError` for a URL, which would become a local directory."""
    from grpojob.errors import UserError

    if _URL_SCHEME.match(str(path)):
        url = str(path).replace(":/", "://", 1)
        raise UserError(f"the output directory must be a local path, not the URL {url}; mount the storage instead")
    return path.expanduser()


@app.command("init")
def init_project(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory to create the files in.")],
) -> None:
    """Create a starter manifest, data and reward function."""
    from grpojob.entrypoints.scaffold import write_starter_project

    with _handle_job_errors():
        directory = _parse_output_directory(directory)
        write_starter_project(directory)
    print(f"Now train with: grpojob run {shlex.quote(str(directory / 'job.yaml'))}")


@app.command("run")
def run_job(
    manifest: ManifestArgument,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output directory. [default: runs/NAME]")
    ] = None,
    overrides: OverridesOption = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on this port of 127.0.0.1.")
    ] = None,
    keep_working_directory: Annotated[bool, typer.Option("--paths-from-here", hidden=True)] = False,
) -> None:
    """Train on this machine. Rerun with the same output directory to resume."""
    working_directory = Path.cwd()
    with _open_job(manifest, overrides, change_directory=not keep_working_directory) as job:
        output_directory = working_directory / _parse_output_directory(output or Path("runs", job.metadata.name))
        from grpojob.entrypoints import commands

        asyncio.run(commands.run_local_job(job, output_directory, metrics_port))


@app.command("validate")
def validate_job(manifest: ManifestArgument, overrides: OverridesOption = None) -> None:
    """Validate the spec, data and handlers without loading weights."""
    with _open_job(manifest, overrides) as job:
        from grpojob.entrypoints import commands

        asyncio.run(commands.validate_job(job))


@app.command("plan")
def plan_job(
    manifest: ManifestArgument,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory of each GPU, such as 80Gi. [default: this machine's]")
    ] = None,
    overrides: OverridesOption = None,
) -> None:
    """Estimate each role's GPU memory, host memory and disk from the model's config. Exit 2 if the job does not fit."""
    with _open_job(manifest, overrides) as job:
        from grpojob.planning.command import print_plan

        print_plan(job.spec, gpu_memory)


@app.command("eval")
def evaluate_model(
    manifest: ManifestArgument,
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Evaluate this model instead of model.name.")
    ] = None,
    overrides: OverridesOption = None,
) -> None:
    """Evaluate a model on data.eval."""
    model_overrides = [f"model.name={json.dumps(str(model.absolute()), ensure_ascii=False)}"] if model else []
    with _open_job(manifest, [*(overrides or ()), *model_overrides]) as job:
        from grpojob.entrypoints import commands

        asyncio.run(commands.evaluate_model(job))


@app.command("judge")
def judge_responses(
    manifest: ManifestArgument,
    rows: Annotated[Path, typer.Argument(metavar="ROWS.jsonl", help="Data rows with a response column.")],
    overrides: OverridesOption = None,
) -> None:
    """Score responses with the job's judgers, without a model."""
    rows_path = rows.absolute()
    with _open_job(manifest, overrides) as job:
        from grpojob.entrypoints import commands

        asyncio.run(commands.judge_responses(job, rows_path))


@app.command("report")
def generate_report(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run's output directory.")],
) -> None:
    """Write report.html for a running or finished run."""
    from grpojob.observability.report.builder import write_report

    with _handle_job_errors():
        print(write_report(run_directory))


@app.command("doctor")
def check_machine(
    engine: Annotated[
        str | None,
        typer.Option(help="The `rollout.engine` that receives the weight update. [default: the first one installed]"),
    ] = None,
) -> None:
    """Check this machine's devices, fast paths and engine, on a tiny random model."""
    from grpojob.doctor.report import run_doctor

    with _handle_job_errors():
        has_passed = run_doctor(engine)
    if not has_passed:
        raise typer.Exit(1)


# The parameter names of the two commands below are the flags that the operator passes, also to older images.
@app.command("head", hidden=True)
def run_head_pod(
    manifest: ManifestArgument,
    output: Annotated[Path, typer.Option()],
    address: PodAddressOption,
    uid: Annotated[str, typer.Option()],
    attempt: int = 1,
) -> None:
    """Run the Ray head and the driver, as the main process of the head pod."""
    with _open_job(manifest, None, change_directory=False) as job:
        from grpojob.entrypoints import pod

        asyncio.run(pod.run_head(job, output_directory=output, pod_address=address, job_uid=uid, attempt=attempt))


@app.command("worker", hidden=True)
def run_worker_pod(
    name: str, head: Annotated[str, typer.Option()], address: PodAddressOption, cpus: int | None = None, gpus: int = 0
) -> None:
    """Run a Ray node, as the main process of a trainer, rollout or judger pod."""
    from grpojob.entrypoints import pod

    pod.run_worker(name, head_host=head, pod_address=address, cpu_count=cpus, gpu_count=gpus)
