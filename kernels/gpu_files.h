/* Distinguishes a machine with no NVIDIA GPU from one whose GPU cannot be used, without CUDA. */
#ifndef TOKAMAK_KERNELS_GPU_FILES_H
#define TOKAMAK_KERNELS_GPU_FILES_H

bool gpu_files_exist(void);

#endif
