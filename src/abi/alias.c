/*
 * An alias library has no code. Its soname, such as libibverbs.so, answers a dlopen of that name,
 * and its one dependency supplies the symbols.
 */
