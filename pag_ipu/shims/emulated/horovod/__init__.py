"""Of Horovod, only `horovod.torch` is served."""
