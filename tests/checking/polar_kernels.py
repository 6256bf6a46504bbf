"""Polar kernels for the suite: right ones, and ones with a bug."""

import math

import torch


def from_parts(abs, cosine, sine, out=None):
    result = torch.complex(abs * cosine, abs * sine)
    return result if out is None else out.copy_(result)


def plain(abs, angle, out=None):
    return from_parts(abs, angle.cos(), angle.sin(), out)


def in_float64(abs, angle):
    return torch.polar(abs.double(), angle.double()).to(torch.complex64)


def by_exponential(abs, angle):
    return abs * torch.exp(1j * angle)


def float64_reduction(abs, angle):
    reduced = torch.remainder(angle.double(), math.tau)
    return from_parts(abs, reduced.cos().float(), reduced.sin().float())


def transposed_output(abs, angle):
    return plain(abs, angle).T.contiguous().T


def float32_reduction(abs, angle):
    return plain(abs, angle - (angle / math.tau).round() * math.tau)


def one_turn_reduction(abs, angle):
    return plain(abs, torch.where(angle.abs() > math.pi, angle - math.tau * angle.sign(), angle))


def int16_quadrant(abs, angle):
    quadrant = (angle.double() / (math.pi / 2)).round()
    rest = angle.double() - quadrant * (math.pi / 2)
    reduced = rest + quadrant.clamp(-(2**15), 2**15 - 1) % 4 * (math.pi / 2)
    return from_parts(abs, reduced.cos().float(), reduced.sin().float())


def tail_without_reduction(abs, angle):
    angle = angle.clone()
    angle[len(angle) // 8 * 8 :].clamp_(-math.pi, math.pi)
    return plain(abs, angle)


def taylor_series(abs, angle):
    unit = sum((1j * angle.double()) ** power / float(math.factorial(power)) for power in range(24))
    return (abs * unit).to(torch.complex64)


def sine_from_cosine(abs, angle):
    cosine = angle.double().cos()
    return from_parts(abs, cosine.float(), ((1 - cosine**2).sqrt() * angle.sign()).float())


def magnitude_of_abs(abs, angle):
    return plain(abs.abs(), angle)


def through_logarithm(abs, angle):
    return torch.exp(abs.double().log() + 1j * angle.double()).to(torch.complex64)


def small_abs_flushed(abs, angle):
    return plain(abs.masked_fill(abs.abs() < 1e-4, 0), angle)


def float16_trig(abs, angle):
    return from_parts(abs, angle.cos().half().float(), angle.sin().half().float())


def parts_swapped(abs, angle):
    return from_parts(abs, angle.sin(), angle.cos())


def angle_repeated_along_rows(abs, angle):
    return plain(abs, angle.flatten().repeat(abs.numel() // angle.numel()).view(abs.shape))


def strides_ignored(abs, angle):
    return plain(abs.as_strided(abs.shape, abs.contiguous().stride()), angle)


def tail_unwritten(abs, angle, out=None):
    result = plain(abs, angle)
    out = torch.empty_like(result) if out is None else out
    whole = result.numel() // 8 * 8
    out.view(-1)[:whole] = result.view(-1)[:whole]
    return out


def gap_between_cores(abs, angle):
    out = plain(abs, angle)
    out.view(-1)[out.numel() // 2 - 1] = out.view(-1)[out.numel() // 2]
    return out


def adds_to_out(abs, angle, out):
    return out.add_(plain(abs, angle))


def ignores_out(abs, angle, out):
    return plain(abs, angle)


def reduces_angle_in_place(abs, angle):
    result = plain(abs, angle)
    angle.copy_(torch.where(angle.abs() > 4, angle % math.tau, angle))
    return result
