import random

from kexp.bench.kernel import sampling


def samples_taken(time_us, noise, leader=sampling.NO_LEADER):
    rng, rounds = random.Random(1), []
    while not rounds or not sampling.is_enough(rounds, leader):
        rounds.append([time_us * rng.gauss(1, noise)])
    return len(rounds)


def test_noise_buys_repeats_only_for_a_contender():
    assert samples_taken(100, 0.001) == sampling.MIN_SAMPLES
    assert sampling.MIN_SAMPLES < samples_taken(100, 0.05) <= sampling.MAX_SAMPLES
    assert samples_taken(100, 0.05, sampling.Reading(80, 80)) == sampling.MIN_SAMPLES


def test_an_unlucky_first_draw_rules_nobody_out():
    leader = sampling.read([[150, 50], [150, 50], [900, 50]])
    assert leader == (100, 150)
    assert not sampling.is_behind(160, leader)
    assert sampling.is_behind(180, leader)
