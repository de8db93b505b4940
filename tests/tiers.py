"""Which tests each of `scripts/test --quick`, `scripts/test` and `scripts/test --all` runs."""

import re

# Files and folders that need no engine, apart from their tests that ask for the `host` fixture.
QUICK = (
    "agent",
    "api/test_charts.py",
    "commands/test_lines.py",
    "commands/test_magics.py",
    "commands/test_reads.py",
    "common/chunks",
    "common/state/test_graphs.py",
    "common/state/test_library_state.py",
    "common/state/test_plain.py",
    "common/state/test_rebuild.py",
    "common/wire",
    "config",
    "docs/test_tables.py",
    "docs/test_text.py",
    "kernel/test_conversation.py",
    "kernel/test_output.py",
    "kernel/test_protocol.py",
    "providers/test_retry.py",
    "providers/test_subprocess.py",
    "providers/test_transports.py",
    "proxy/test_proxy.py",
    "sandbox/lifetime/test_ending.py",
    "sandbox/lifetime/test_record.py",
    "snapshots/test_autosaves.py",
    "snapshots/test_exchange.py",
    "snapshots/test_store.py",
    "supervisor/test_bills.py",
    "test_imports.py",
    "workspace/test_credentials.py",
    "workspace/test_faults.py",
    "workspace/test_model.py",
    "workspace/test_rules.py",
    "workspace/test_snapshots.py",
)

# CI has twenty minutes. Each of these repeats, on one more provider or input, a scenario that CI does run.
REPEATS = (
    r"Test(Apple|Boxd|Cloudflare|Daytona|Exe|Islo|Modal|Podman|Sbx|Smolvm|Vercel)::test_another_kernel_attaches",
    r"Test(Command|Docker|Subprocess)::test_another_kernel_attaches",
    # A tour, a job or another engine runs a notebook on each of these.
    r"Test(Command|Daytona|E2B|Islo|Modal|Podman|Subprocess)::test_a_notebook_moves",
    r"Test(Kubernetes|ThroughALoginNode)::test_(another_kernel_attaches|a_host_killed_in_mid_create)",
    r"Test(Apple|Podman)::test_(?!a_notebook_moves|a_process_keeps|another_process|mounts_limits|both_listing)",
    r"test_the_tour_goes_there_and_back\[(daytona|exe|docker|podman)\]",
    r"test_the_tour_runs_(in_a_terminal|unattended)",
    r"test_outputs_are_those_of_stock_ipykernel\[(train|explore)\]",
    r"test_state_through_a_handoff.py::test_case\[(sklearn|class_super|function_reads|out_and)",
    r"test_a_created_sandbox_behaves_in_a_pipeline\[bare\]",
    r"test_an_image_with_only_python_works_with_no_index_anywhere",
    r"test_packages_arrive_at_the_same_version_else_the_nearest\[pip\]",
    r"test_breakpoints_follow_the_notebook",
    r"test_code_runs_as_written_and_leaves_no_file\[go-",
    r"test_the_example_plugin_installs_and_passes_the_suite",
    r"test_dask_workers_in_pods_talk_directly",
    r"test_keys_are_exchanged_again_in_mid_transfer",
    r"test_the_end_of_the_host_in_mid_cell\[(kill_the_server|restart)\]",
    r"test_sigkill_at_each_step_of_a_handoff\[(create|start kernel|fetch|exit|stop|release)",
    r"test_results_outlast_the_machine_that_reads_them\[variables\]",
    r"test_a_job_runs_without_a_volume_where_it_gets_none|test_on_islo_without_webhooks",
    r"test_bursts.py::test_(what_the_cell_reads|only_plain_data).*\[extension\]",
    r"test_keep_running_lets_the_cell_finish\[shutdown\]",
    r"test_a_bad_frame_ends_the_link_with_a_clear_error\[garbage\]",
    r"test_moves_between_the_oldest_and_the_newest_python\[3.10 ",
)

# These take longest, so they start first and no worker is left alone with one at the end.
SLOWEST = (
    "test_containers",
    "test_kubernetes",
    "browser/",
    "migration/",
    "test_cases",
    "test_end_to_end",
    "supervisor/",
    "providers/",
    "packages/",
)


def holds_quick_tests(path):
    """`path` is relative to this folder."""
    return any(path.is_relative_to(quick) or f"{quick}/".startswith(f"{path}/") for quick in QUICK)


def belongs(item, tier):
    if tier == "quick" and "host" in item.fixturenames:
        return False
    return tier == "all" or not any(re.search(pattern, item.nodeid) for pattern in REPEATS)


def rank(item):
    return next((index for index, part in enumerate(SLOWEST) if part in item.nodeid), len(SLOWEST))
