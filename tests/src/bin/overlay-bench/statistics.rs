//! Takes samples in turns, and sums them up.

use anyhow::Result;
use serde::Serialize;

/// Samples every subject once a round, so that a noisy moment hits all alike. Returns each
/// subject's samples.
pub fn interleaved<S, T>(
    subjects: &[S],
    rounds: u16,
    mut sample: impl FnMut(&S) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
    for round in 0..usize::from(rounds) {
        // Each round starts one later, so that none always runs first.
        for index in (0..subjects.len()).map(|turn| (round + turn) % subjects.len()) {
            samples[index].push(sample(&subjects[index])?);
        }
    }
    Ok(samples)
}

/// At least one value, sorted.
pub struct Distribution(Vec<f64>);

impl Distribution {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        Self(sorted)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let position = share * (self.0.len() - 1) as f64;
        let (below, above) = (self.0[position as usize], self.0[position.ceil() as usize]);
        below + (above - below) * position.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// As deaf to outliers as the median, but finer than the steps of a coarse clock.
    pub fn mean_of_middle_half(&self) -> f64 {
        let quarter = self.0.len() / 4;
        let middle = &self.0[quarter..self.0.len() - quarter];
        middle.iter().sum::<f64>() / middle.len() as f64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let values = Distribution::of(values);
        Self {
            lower_quartile: values.quantile(0.25),
            median: values.median(),
            upper_quartile: values.quantile(0.75),
        }
    }

    /// Only ever compares samples of one round.
    pub fn of_ratios(samples: &[f64], baseline: &[f64]) -> Self {
        Self::of(samples.iter().zip(baseline).map(|(own, base)| own / base))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate_between_samples() {
        let expected = Spread {
            lower_quartile: 1.75,
            median: 2.5,
            upper_quartile: 3.25,
        };
        assert_eq!(Spread::of([4.0, 1.0, 3.0, 2.0]), expected);
    }

    #[test]
    fn a_slow_round_that_hits_every_row_leaves_the_ratio_alone() {
        let ratio = Spread::of_ratios(&[200.0, 20.0, 100.0], &[100.0, 10.0, 50.0]);
        assert_eq!(ratio, Spread::of([2.0]));
    }

    #[test]
    fn subjects_take_turns_to_go_first() {
        let mut turns = 0..;
        let samples = interleaved(&["a", "b"], 2, |_| Ok(turns.next().unwrap()));
        assert_eq!(samples.unwrap(), [[0, 3], [1, 2]]);
    }
}
