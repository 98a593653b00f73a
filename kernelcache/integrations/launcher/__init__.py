"""kernelcache-cc: a launcher for nvcc, gcc and clang, keyed on the files that the compiler says it read."""
