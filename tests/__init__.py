# As a package, this folder stays off sys.path, where its kernels/ would pass for the library of
# that name, which transformers looks for.
