"""The numbers that steer the search, each with its reason."""

from qdqtool.evaluation.gates import Goal

# What is chosen

ALLOWANCE = 0.1
"""With no goal, accuracy may cost this share of the fastest candidate's time."""
TIE = 0.02
"""Two plans of one model differ in a few kernels, but the estimate cannot tell them apart more finely than this."""
CLOSE_ENOUGH = ALLOWANCE / 2
"""A slow model that keeps the goal within this share of the fastest time is not searched for minutes more."""
SAME_TIME = 0.002
"""Times this close are printed alike."""
FLOOR = Goal(min_sqnr=15, min_score=90)
"""With no goal, an 8-bit model keeps these whatever that costs. Below them, few tasks survive."""
FOUR_BIT_FLOOR = Goal(min_sqnr=10)
"""Four bits are asked for with less accuracy in mind, but not for an error of a third of the signal."""
FLOOR_CAUTION_DB = 1.0
"""The floor is aimed at from above, since it is to hold on other data too."""
AMPLE_DB, AMPLE_SCORE = 40.0, 99.5
"""With no goal, no time is spent on a result whose error is under a hundredth of its signal, and hardly shows."""
GOOD_DB = 25.0
"""From here on, a slow model is tried with no remedy but float: the others take as long to try as all the rest."""
WORTH_IT_DB = 1.0
"""What the whole allowance would have to buy. Each move must gain its share of this."""
LEAST_COVERAGE, COVERAGE_SLACK = 95.5, 0.5
"""CI jobs gate on 95%, and attention's share of the work changes a little with the input shapes."""
MOST_UNCOVERED = 5.0
"""The percentage of the work that may go to float where placement does not reach that coverage anyway."""
MOST_LIFTED = 15.0
"""The percentage of the work that a 4-bit format may lift to 8 bits, since size is why it was asked for."""

# On how many samples

SAMPLES = 32
"""They give the SQNR to about half a decibel."""
MOST_SAMPLES = 256
RUN_WORK, SCORE_RUN_WORK = 4e10, 6e11
"""The multiply-adds of one run of a candidate, without and with a goal for its score: seconds on a few cores."""
TEST_RUNS = 4
"""The winner alone is tested, so with no goal its test may take the work of so many runs."""

# What a move costs

FREE = 1e-4
"""A move that adds less than this share of the model's time is free. A hundred of them still cost only 1%."""
COVERAGE_PRICES = (1, 0.5, 0.25, 0.1)
"""What all the spare coverage may be worth, in allowances of time."""
PRICING_DISTANCE = 3
"""Every third unit is priced in one kernel list. Those between keep their kernels apart."""
DESCENTS = 3
"""How often layers that are faster in float are looked for. Each one taken makes its neighbours cheaper."""
BATCH_FACTORS = (8, 64)
"""The multiples of the batch that are tried, for shapes at which the format gains."""
LEAST_WORK = 50.0
"""A format gains only if at least this percentage of the work stays in it."""

# What a move gains

ATTRIBUTION_RUNS = 12
"""On each batch. Their 66 pairs on 4 batches give more equations than most models have layers."""
BENCH_BATCHES, SLOW_BENCH_BATCHES = 4, 2
CONFIRMED_PARTS = 4
"""So many of the noisiest layers are run alone, since the noise of a ruined layer is not linear in its error."""
DOMINANT = 0.1
"""The share of the noise from which a layer is confirmed."""
DROWNED = 0.1
"""If the confirmed layers leave less than this share of the noise, the rest is attributed again without them."""
HALF_THE_NOISE_DB = 3.0
CORRECTIONS = 2
"""How often the noise is attributed anew, while half of what a choice leaves is a surprise. A slow model gets one."""
MEASURED_SHARE = 0.98
"""Remedies other than float are fitted only for the units that cause this much of the noise."""
LEAST_GAIN = 0.93
"""A remedy that leaves more of a unit's noise than this may only have been lucky."""

# How a goal is reached

AIM_DB = 0.2
"""Aimed at above the goal. It doubles with each miss."""
PRUNING_RUNS = 2
"""Cheaper choices that are run after the first that keeps the goal. Each halves what is left to gain."""
RETRIES = 2
"""How often the aim is raised after the held-out samples have refused a winner, before the float model is taken."""
FRONTIER_ROWS = range(3, 7)
"""Unless the model is slow to run, one more than the least is sought."""
FRONTIER_STEPS_DB = (6.0, 3.0, 1.5)
"""How much more accurate than the last row a row is sought that only fills the frontier."""

# The precision fallback

POOR_DB = 20.0
"""Below this, a quantized model is searched for a cause, and the user is told."""
CONVERSION_DB = {"fp16": 40.0, "bf16": 22.0}
"""What a model that is only converted should keep. BF16 has three bits less, at 6 dB each."""
CLEAR_GAIN_DB = 6.0
"""A fallback that gains less has not found the cause."""
SLACK_DB = 3.0
"""What giving nodes back to 16 bits may lose."""
MOST_SPLITS, MOST_SUSPECTS = 24, 4
"""They bound its runs: enough to find two culprits among four thousand nodes."""
