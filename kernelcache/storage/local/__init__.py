"""The store on this machine's disk, the locks on compiles and fetches, and the files beside them."""
