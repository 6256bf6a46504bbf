"""Running msprof and Huawei's compiler as child processes."""
