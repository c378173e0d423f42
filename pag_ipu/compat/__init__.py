"""What the emulator's PopXL needs of the tape. Importing this hands it over; the SDK has its own."""

from pag_ipu import backend

if backend.NAME == "emulator":
    from pag_ipu.compat.autodiff import differentiate
    from pag_ipu.emulator.popxl.transforms.autodiff import _differentiators

    _differentiators.append(differentiate)
