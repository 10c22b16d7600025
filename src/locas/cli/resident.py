"""`locas resident`, which shows and stops what `locas ask` leaves running."""

import click

from locas.cli import options
from locas.cli.output import result, table
from locas.resident import client
from locas.store.store import Store


@click.command()
@click.option("--stop", is_flag=True, help="End the resident process. A server is left running.")
@options.as_json
def resident(stop: bool, as_json: bool) -> None:
    """Show the processes that keep a model loaded for `locas ask`."""
    store = Store()
    stopped = client.stop(store) if stop else []
    processes = client.running(store)
    if stopped:
        text = "\n".join(f"Stopped process {pid}." for pid in stopped)
    elif stop or not processes:
        text = "No resident process is running."
    else:
        rows = [[each["kind"], str(each["pid"]), ", ".join(each["models"])] for each in processes]
        text = table(["Kind", "Process", "Model"], rows, left=3)
    result(as_json, {"processes": processes, "stopped": stopped}, text)
