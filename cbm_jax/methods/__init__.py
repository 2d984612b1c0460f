"""One file a method, with its settings: from a store to concept scores. The rest is shared."""

from cbm_jax.methods import cdm, cf_cbm, labo, lf_cbm, lm4cv, probe, random_layer, supervised, vlg
from cbm_jax.methods.base import Method

METHODS = {
    "vlg-cbm": Method(vlg.VlgSettings, vlg.fit),
    "cf-cbm": Method(cf_cbm.CfCbmSettings, cf_cbm.fit),
    "cdm": Method(cdm.CdmSettings, cdm.fit),
    "lf-cbm": Method(lf_cbm.LfCbmSettings, lf_cbm.fit),
    "labo": Method(labo.LaboSettings, labo.fit),
    "lm4cv": Method(lm4cv.Lm4cvSettings, lm4cv.fit),
    "supervised": Method(supervised.SupervisedSettings, supervised.fit),
    "random": Method(random_layer.RandomSettings, random_layer.fit),
    "probe": Method(probe.ProbeSettings, probe.fit),
}
