"""One file per fault. Only these know the private names of a library."""
