"""Which files a compile read, and whether they are still the same.

For every compiler: `lexer` reads a text, `probes` finds what __has_include asks for, `macros` and `computed_names` what
macros can hide, and `watch` what changed during a compile.

For NVRTC: `freezing` copies a source's headers where its text names them all. Otherwise `discovery` turns the headers
that were read into `lookups`, which another machine repeats.
"""
