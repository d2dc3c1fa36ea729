"""An extension of Intel's driver that the official header lacks. Other drivers leave it as it is."""

import ctypes

DPAS = 2  # the flag for matrix engines


class ze_intel_device_module_dp_exp_properties_t(ctypes.Structure):
    STYPE = 0x00030013
    _fields_ = [("stype", ctypes.c_uint32), ("pNext", ctypes.c_void_p), ("flags", ctypes.c_uint32)]
