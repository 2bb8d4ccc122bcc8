"""Real child processes, forked from a server that has done the imports, so that each starts at once."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "alembic.command", "saga", "saga.stores.postgres", "saga.stores.sqlite", "tests.settling.world"]
)


class Children:
    """Kills those that are still there at the end."""

    def __init__(self):
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.join()

    def start(self, target, *args):
        process = CONTEXT.Process(target=target, args=args, daemon=True)
        process.start()
        self._processes.append(process)
        return process

    def run(self, target, *args):
        return exit_code(self.start(target, *args))


def exit_code(process):
    process.join(60)
    return process.exitcode
