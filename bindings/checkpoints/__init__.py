"""The checkpoint tools: `sparsesync diff`, `apply`, `inspect` and `checkout`."""
