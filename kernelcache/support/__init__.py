"""What every layer uses: units, the log, fork safety, threads and the write-once table."""
