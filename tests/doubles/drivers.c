/* The process lists of the NPU's DCMI and of NVML. The variable DRIVER_PIDS has the pids of one device.
 * The signatures are those of Ray's and nputop's bindings of DCMI, and of NVIDIA's nvidia-ml-py.
 * As on an A3, a card has two chips. The pids are on the last chip, whose logical id is 3. */
#include <stdlib.h>
#include <string.h>

struct dcmi_proc_mem_info { int proc_id; unsigned long proc_mem_usage; };
struct nvml_process { unsigned pid; unsigned long long usedGpuMemory; unsigned gpuInstanceId, computeInstanceId; };

static int read_pids(int *pids) {
    int count = 0;
    for (char *text = getenv("DRIVER_PIDS"); *text;) pids[count++] = strtol(text, &text, 10);
    return count;
}

int dcmi_init(void) { return 0; }
int dcmi_get_card_list(int *count, int *cards, int size) { *count = 2; cards[0] = 4; cards[1] = 7; return 0; }
int dcmi_get_device_num_in_card(int card, int *count) { *count = 2; return 0; }
int dcmi_get_device_logic_id(int *id, int card, int chip) { *id = 2 * (card == 7) + chip; return 0; }
int dcmi_get_device_resource_info(int card, int chip, struct dcmi_proc_mem_info *processes, int *count) {
    int pids[16];
    if (!getenv("DRIVER_PIDS")) return -8005;
    *count = card == 7 && chip == 1 ? read_pids(pids) : 0;
    for (int i = 0; i < *count; i++) processes[i] = (struct dcmi_proc_mem_info){pids[i], 1 << 30};
    return 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    *handle = (void *)0x700000001234;
    return strcmp(uuid, "GPU-1234") ? 6 : 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct nvml_process *processes) {
    int pids[16];
    if (handle != (void *)0x700000001234 || !getenv("DRIVER_PIDS")) return 2;
    *count = read_pids(pids);
    for (int i = 0; i < *count; i++) processes[i] = (struct nvml_process){pids[i], 1 << 30, -1, -1};
    return 0;
}
