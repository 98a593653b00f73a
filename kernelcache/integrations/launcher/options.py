"""What is known of the options of gcc, clang and nvcc. An option that is not named here goes into the key as it is."""

import os
import re

from kernelcache.errors import Uncacheable

LANGUAGES = {".c": "c", ".cu": "cu"} | dict.fromkeys((".cc", ".cp", ".cpp", ".cxx", ".c++", ".C", ".CPP"), "c++")
# The options that ask for one output, with its default suffix.
OUTPUTS = {"-c": ".o", "-dc": ".o", "-dw": ".o", "-cubin": ".cubin", "-ptx": ".ptx", "-fatbin": ".fatbin"}
# With any of these, the command compiles nothing or only links.
NOT_COMPILING = frozenset(
    "-E -M -MM -### --version -V --help -h -fsyntax-only -dryrun -dlink -lib -link -run -clean".split()  # noqa: SIM905
)
# Each names a folder that the compiler then reports among those that it searches, or a program that it reports.
FOLDERS = ("-isystem", "-iquote", "-idirafter", "-isysroot", "--sysroot", "--gcc-toolchain", "-I", "-B", "-ccbin")
FORCED = ("-include", "-imacros")
# They cannot change a compile's result.
IGNORED = ("-L", "-l", "-Xlinker", "-t", "-jobserver")
PREFIX_MAPS = ("-ffile-prefix-map", "-fdebug-prefix-map", "-fmacro-prefix-map")

# Of gcc and clang. The value is the next argument, or follows at once.
GCC_JOINED = (*FOLDERS[:4], *FORCED, "-MF", "-MT", "-MQ", "-I", "-B", "-D", "-U", "-L", "-l", "-o", "-x")
# The value is the next argument, or follows "=".
GCC_VALUED = frozenset(
    (
        *("--sysroot", "--gcc-toolchain", "--param", "-target", "-arch", "-mllvm", "-z", "-u", *PREFIX_MAPS),
        *("-Xclang", "-Xassembler", "-Xpreprocessor", "-Xlinker"),
    )
)
# Of nvcc, by their short names.
NVCC_JOINED = ("-I", "-D", "-U", "-L", "-l")
NVCC_VALUED = frozenset(
    """
    -o -odir -x -MF -MT -I -D -U -L -l -O -m -t -e -include -isystem -ccbin -optf -arch -code -gencode -std -stdlib -rdc
    -Xcompiler -Xptxas -Xlinker -Xnvlink -Xarchive -Xfatbin -Xcudafe -Xcicc -Xtileiras -maxrregcount -ftz -fmad
    -prec-div -prec-sqrt -default-stream -Werror -diag-error -diag-suppress -diag-warn -cudart -cudadevrt -opt-info -Ofc
    -dopt -ftemplate-depth -ftemplate-backtrace-limit -fmax-errors -split-compile -split-compile-extended -compress-mode
    -static-global-template-stub -device-entity-has-hidden-visibility -frandom-seed -jtd -target-dir -keep-dir -time
    """.split()  # noqa: SIM905
)
# nvcc's long names that are not the short one with another dash.
NVCC_SHORT_NAMES = {
    "--compile": "-c",
    "--device-c": "-dc",
    "--device-w": "-dw",
    "--device-link": "-dlink",
    "--preprocess": "-E",
    "--clean-targets": "-clean",
    "--generate-dependencies": "-M",
    "--generate-nonsystem-dependencies": "-MM",
    "--generate-dependencies-with-compile": "-MD",
    "--generate-nonsystem-dependencies-with-compile": "-MMD",
    "--generate-dependency-targets": "-MP",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
    "--output-file": "-o",
    "--output-directory": "-odir",
    "--pre-include": "-include",
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--library": "-l",
    "--library-path": "-L",
    "--compiler-bindir": "-ccbin",
    "--options-file": "-optf",
    "--optimize": "-O",
    "--machine": "-m",
    "--threads": "-t",
    "--entries": "-e",
    "--verbose": "-v",
    "--version": "-V",
    "--help": "-h",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--generate-code": "-gencode",
    "--relocatable-device-code": "-rdc",
    "--compiler-options": "-Xcompiler",
    "--ptxas-options": "-Xptxas",
    "--linker-options": "-Xlinker",
    "--nvlink-options": "-Xnvlink",
    "--archive-options": "-Xarchive",
    "--tileiras-options": "-Xtileiras",
    "--optimization-info": "-opt-info",
    "--Ofast-compile": "-Ofc",
    "--jump-table-density": "-jtd",
    "--target-directory": "-target-dir",
    "--libdevice-directory": "-ldir",
}

# They read or write files besides the output and the depfile, or print times.
_WITH_OTHER_FILES = re.compile(
    r"""--?(?:
        save-temps|save-stats|keep(?:-dir)?$|time$|coverage$|specs|wrapper|aux-info|serialize-diagnostics|MJ|config
        |gsplit-dwarf|include-pch|emit-pch|load$|analyze|ivfsoverlay|ldir|apply-controls|optf|options-file|remap
        |f(?:plugin|pass-plugin|profile|auto-profile|branch-probabilities|test-coverage|dump-|stack-usage|callgraph-info
            |time-|device-time-trace|mem-report|modules|module-|prebuilt|pch-|save-optimization|opt-info[^=]*=|deps-
            |sanitize-[\w-]*list|xray-\w+-\w+=|diagnostics-(?:format=\w+-file|add-output)|preprocessed|compare-debug)
    )""",
    re.VERBOSE,
)


def has_other_files(name: str) -> bool:
    """Whether an option is known to read or write files that a key would not cover."""
    return _WITH_OTHER_FILES.match(name) is not None


def check_unknown(option: str) -> None:
    """Raises Uncacheable if an option, or one that it passes to another tool, may read or write a file."""
    first, *passed = re.split(r"[\s,=]+", option)
    is_listing = first in ("-Wa", "-Xassembler") and any(re.match(r"-a|--MD", word) for word in passed)
    is_input = first in ("-Wp", "-Xpreprocessor", "-Xclang") and any(re.match(r"-[IMi]", word) for word in passed)
    # A bare word such as "all" or "3" is a file's name only by chance, but for the value of an -f option.
    paths = [word for word in passed if "." in word or first.startswith("-f")]
    names_a_file = "/" in option or any(word.startswith("@") for word in passed) or any(map(os.path.isfile, paths))
    if is_listing or is_input or names_a_file or any(map(has_other_files, (option, first, *passed))):
        raise Uncacheable(f"{option} may read or write other files")
