"""Starts the `kernelcache` command."""

import gc
import sys


def main() -> None:
    """Runs the command. `run` delays every job, so its two usual forms start without the parser's imports."""
    match sys.argv[1:]:
        case ["run", "--", *command] if command:
            _run(command, None)
        case ["run", "--job", job, "--", *command] if command:
            _run(command, job)
    from kernelcache.cli import main as parsing
    from kernelcache.support import interrupts

    interrupts.quietly(lambda: parsing.main(prog_name="kernelcache"))


def _run(command: list[str], job: str | None) -> None:
    # The imports leave no garbage, so to look for it every few hundred objects would only delay the job.
    gc.set_threshold(100_000)
    from kernelcache.cli.commands.running import run_if_sound

    run_if_sound(command, job)


if __name__ == "__main__":
    main()
