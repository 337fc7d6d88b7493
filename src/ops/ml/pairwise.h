// Two inner operators that combine the results of one-against-one classifiers. Each has the attribute `classes`, and a
// float32 input with a column for each pair of classes i < j, in the order (0, 1), (0, 2) ... (1, 2) ...
//
// ferrule.PairwiseVote gives the class that wins most pairs, or the first of several. A positive input is a win for i.
//
// ferrule.PairwiseCoupling takes the chance of i against j, and gives each class's probability. It is the second method
// of Wu, Lin and Weng (2004), which minimises p Q p by coordinate descent. libsvm stops that early, which shows in the
// third digit, so the rule for stopping is part of the meaning.
#ifndef FR_OPS_ML_PAIRWISE_H
#define FR_OPS_ML_PAIRWISE_H

#define FR_COUPLING_ROUNDS 100
// A sample is done when each element of Q p is within this, divided by the number of classes, of p Q p.
#define FR_COUPLING_TOLERANCE 0.005f

#endif
