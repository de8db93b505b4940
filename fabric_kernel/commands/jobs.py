"""`jobs`, `logs`, `wait` and `cancel`, and the start of a job by `%%fabric --background`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Awaitable, Callable
from typing import Any

from fabric_kernel.commands.cards import Card, Table, facts
from fabric_kernel.commands.replay import COLOURS, Replay
from fabric_kernel.commands.spec import TRUST, Argument, Call, Command, Flag, Result
from fabric_kernel.config.log import explain
from fabric_kernel.config.options import make_target
from fabric_kernel.config.quantities import parse_duration
from fabric_kernel.config.target import Target
from fabric_kernel.errors import NotFoundError, SandboxError, TrustError
from fabric_kernel.jobs.output import OutputReader, last_line
from fabric_kernel.jobs.record import Job, all_jobs, check_name, find_job, job_folder
from fabric_kernel.jobs.results import assign_results, remove_job
from fabric_kernel.reporter import format_duration, some_of
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.tasks import together

GRACE_SECONDS = 30.0
_KEPT_SECONDS = 30 * 24 * 3600.0
_CARD_EVERY = 1.0
_JOB = Argument("job", "job")


async def current_target(call: Call) -> Target:
    """Where cells run now, with any options laid over it."""
    supervisor = call.supervisor
    now: Target | None = getattr(await supervisor.started() or supervisor.absence, "target", None)
    if now is None and supervisor.host:
        return await call.target("subprocess")
    if now is None:
        return await call.session.starting_target(call.options)
    # A name is one sandbox's.
    return make_target(now.label, call.options, call.session.folder, dataclasses.replace(now, name=None))


def code_for_script(script: list[str], language: str) -> str:
    """A cell in another language is a child of the job's kernel, which passes its output on."""
    return f"__import__('fabric_kernel.agent.job.scripts', fromlist=['run']).run({script!r}, {language!r})"


async def start_job(
    call: Call,
    target: Target,
    code: str,
    outputs: list[str],
    send_inputs: Callable[[LiveSandbox], Awaitable[None]],
) -> Job:
    jobs, name = call.supervisor.jobs, call["background"] or None
    if name:
        check_name(name)
        for earlier in all_jobs(call.session.root):
            if earlier.name == name:
                await jobs.look(earlier)
    job = await jobs.start(name, target, code, send_inputs, outputs=outputs, trust=call.has("trust"))
    if target.needs_proxy:
        call.session.reporter.notice(
            f"Job '{job.name}' reaches the network through this computer, which must stay awake and online."
        )
    if not call.has("json"):
        call.supervisor.frontend.end_progress()
        card = _card(job).bundle()
        if update := call.supervisor.frontend.show_live(card):
            jobs.beside(_keep_current(job, card, update), f"Showing job '{job.name}'")
    return job


async def _keep_current(job: Job, shown: dict[str, str], update: Callable[[dict[str, str]], None]) -> None:
    with contextlib.suppress(NotFoundError):  # It has been removed.
        while True:
            if (card := _card(job).bundle()) != shown:
                update(shown := card)
            if job.has_ended:
                return
            await asyncio.sleep(_CARD_EVERY)
            job.refresh()


def _card(job: Job) -> Card:
    data, name = job.describe(), job.name
    left = data["ends_in_seconds"]
    table = facts(
        time=format_duration(data["seconds"]),
        limit=left and f"in {format_duration(max(left, 0))}",
        output=COLOURS.sub("", last_line(job))[:200].replace("`", "'"),
        why=job.reason,
    )
    if not job.has_ended:
        way_on = f"`%fabric logs {name}` shows its output, `wait` its results too, and `cancel` ends it."
    elif job.status == "done" and job.outputs:
        way_on = f"`%fabric wait {name}` shows its output, and assigns {some_of(job.outputs)}."
    else:
        way_on = f"`%fabric logs {name}` shows its output."
    return Card(_title(job), [table], [way_on])


def _title(job: Job) -> str:
    verb = {"failed": "has", "cancelled": "was"}.get(job.status, "is")
    return f"Job '{job.name}' on {job.target} {verb} {job.status}"


async def _look(call: Call, job: Job) -> str | None:
    """Returns why only the last known state can be shown."""
    try:
        await call.supervisor.jobs.look(job)
    except Exception as error:  # Whatever it is, it must not hide the other jobs.
        return f"Job '{job.name}' may have got further. {explain(error)}"
    return None


async def _jobs(call: Call) -> Result:
    problems: list[str] = []
    found = all_jobs(call.session.root, problems)
    call.session.reporter.progress("Asking the jobs")
    problems += filter(None, await together(*(_look(call, job) for job in found)))
    if call.has("clear"):
        for job in [job for job in found if job.collected and not job.has("collector")]:
            await asyncio.to_thread(remove_job, call.session, job)
            found.remove(job)
    described = [job.describe() for job in found]
    rows = [
        (job.name, job.target, job.status, format_duration(data["seconds"]), _remark(job))
        for job, data in zip(found, described, strict=True)
    ]
    table = Table(("job", "on", "status", "time", ""), rows)
    card = Card("Jobs" if rows else "This workspace has no job", [table], problems)
    return Result({"jobs": described, "problems": problems}, card)


async def tidy_jobs(call: Call) -> None:
    """Collect the jobs of every workspace that have ended, and remove those collected long ago."""
    for job in all_jobs():
        if problem := await _look(call, job):
            call.session.reporter.notice(problem)
        elif job.collected and job.collected < call.session.clock.now() - _KEPT_SECONDS:
            await asyncio.to_thread(remove_job, call.session, job)
    for record in all_records():
        if record.job and not job_folder(record.job).exists():
            record.update(job="", kept=False)  # Somebody deleted the job's folder, so it is a stray.


def _remark(job: Job) -> str:
    if job.status == "done":
        return "" if job.collected or not job.outputs else f"`%fabric wait {job.name}` assigns its variables"
    return (job.reason or COLOURS.sub("", last_line(job)))[:100].replace("`", "'")


def _tell_notices(call: Call, job: Job) -> None:
    for text in job.notices:
        call.session.reporter.notice(text)


async def _logs(call: Call) -> Result:
    job = find_job(call.session.root, call["job"])
    display = Replay(call, OutputReader(job).new)
    if call.has("follow"):
        await display.during(call.supervisor.jobs.wait(job))
    else:
        if problem := await _look(call, job):
            call.session.reporter.notice(problem)
        await display.catch_up()
    _tell_notices(call, job)
    if job.reason and not call.has("json"):
        call.session.reporter.notice(f"{_title(job)}. {job.reason}")
    return Result(job.describe() | display.data(), None)


async def _wait(call: Call) -> Result:
    supervisor, job = call.supervisor, find_job(call.session.root, call["job"])
    display = Replay(call, OutputReader(job).new)
    call.session.reporter.progress(f"Waiting for job '{job.name}'. An interrupt ends only the wait")
    await display.during(supervisor.jobs.wait(job))
    _tell_notices(call, job)
    if job.status != "done" and not call.has("partial"):
        job.update(collected=call.session.clock.now() if not job.snapshot else None)
        if display.traceback:
            supervisor.frontend.write("stderr", f"{display.traceback}\n")
        saved = f" `%fabric wait {job.name} --partial` assigns the variables that it had by then."
        raise SandboxError(f"{_title(job)}. {job.reason.rstrip('.')}.{saved if job.snapshot else ''}")
    assigned = await _assign(call, job) if job.snapshot else []
    job.update(collected=call.session.clock.now())
    data: dict[str, Any] = job.describe() | display.data() | {"outputs": assigned}
    return Result(
        data, Card(_title(job), [facts(time=format_duration(data["seconds"]), variables=some_of(assigned))])
    )


async def _assign(call: Call, job: Job) -> list[str]:
    supervisor = call.supervisor
    home = await supervisor.ready()
    await home.sync()  # A variable may stand on a file or a module that the job wrote.
    if isinstance(home, LiveSandbox):
        supervisor.code_begins()
    else:
        supervisor.host_code_begins(supervisor.cell)
    try:
        moved = await assign_results(call.session, job, home, trust=call.has("trust"))
    except TrustError as error:
        raise TrustError(
            f"{error} The job keeps them, for `%fabric wait {shlex.quote(job.name)} --trust`."
        ) from None
    for notice in moved.notices:
        call.session.reporter.notice(notice)
    if lost := [f"{each['name']} ({each['reason'].rstrip('.')})" for each in moved.not_carried]:
        tell = call.session.reporter.notice if call.has("partial") else _fail
        tell(f"These could not be loaded: {some_of(lost)}. The job keeps them.")
    return moved.carried


def _fail(text: str) -> None:
    raise SandboxError(text)


async def cancel_job(call: Call, job: Job) -> Result:
    jobs, had_ended = call.supervisor.jobs, job.has_ended
    grace = parse_duration(call["grace"]) if call.has("grace") else GRACE_SECONDS
    call.session.reporter.progress(
        f"Interrupting job '{job.name}', which has {format_duration(grace)} to end"
    )
    await (jobs.give_up if call.has("force") else functools.partial(jobs.cancel, grace=grace))(job)
    _tell_notices(call, job)
    if job.status == "cancelled" and job.sandbox_id and not job.snapshot:
        job.update(collected=call.session.clock.now())
    card = _card(job) if job.sandbox_id else Card(_title(job), notes=[job.reason])
    if had_ended or job.status != "cancelled":
        card.notes.insert(0, "It had ended already.")
    return Result(job.describe(), card)


async def _cancel(call: Call) -> Result:
    return await cancel_job(call, find_job(call.session.root, call["job"]))


COMMANDS = (
    Command(
        "jobs",
        "this workspace's background jobs",
        _jobs,
        flags=(Flag("clear", "remove those that have been waited for or cancelled, with their output"),),
    ),
    Command(
        "logs",
        "a job's output so far",
        _logs,
        (_JOB,),
        (Flag("follow", "go on until the job ends", aliases=("-f",)),),
    ),
    Command(
        "wait",
        "show a job's output to its end, and assign its variables",
        _wait,
        (_JOB,),
        (TRUST, Flag("partial", "assign what a failed or cancelled job had by then")),
    ),
    Command(
        "cancel",
        "interrupt a job, keep its output and files, and end its sandbox",
        _cancel,
        (_JOB,),
        (
            Flag("grace", "how long it may take to write a checkpoint: by default 30s", "DURATION"),
            Flag("force", "end its sandbox at once, and give up what is still there"),
        ),
    ),
)
