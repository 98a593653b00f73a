"""What every layer uses: units, the log, files and blobs, late imports, fork safety, threads and the table."""
