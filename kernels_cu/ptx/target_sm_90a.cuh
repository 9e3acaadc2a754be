// Raises a program's PTX target from sm_90 to sm_90a, for an NVRTC that cannot be given the option.
//
// A `.target` directive holds for all the PTX after it, so this file comes first. NVRTC drops `asm`
// outside a function, and functions that nothing calls, so it is a kernel. It is never launched.
extern "C" __global__ void target_sm_90a() { asm volatile(".target sm_90a"); }
