"""The support code that exports carry. It imports only torch, Triton and `cuda.bindings`.

The files of this folder put a result in the place of the user's code, and a package carries all of them. A plan
carries the files of the subfolders that it uses.
"""
