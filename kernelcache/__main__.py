"""Starts the `kernelcache` command."""

import sys


def main() -> None:
    """Runs the command. `run` with no option delays every job, so it starts without the parser's imports."""
    if sys.argv[1:3] == ["run", "--"] and sys.argv[3:]:
        from kernelcache.cli.commands.running import run_if_settings_are_sound

        run_if_settings_are_sound(sys.argv[3:])
    from kernelcache.cli import main as parsing
    from kernelcache.support import interrupts

    interrupts.quietly(lambda: parsing.main(prog_name="kernelcache"))


if __name__ == "__main__":
    main()
