"""From a symbolic system to machine code: expression graph, LLVM IR, cached object file."""
