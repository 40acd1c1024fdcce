// Runs before TensorBoard's own script, and sets what its first screen shows.
const stored = JSON.parse(localStorage.getItem("_tb_global_settings") ?? "{}");
const layout = {timeSeriesSettingsPaneOpened: false, timeSeriesCardMinWidth: 440, sideBarWidthInPercent: 24};
// Smoothing would move a short curve's last point, and the best point of all would count as an outlier.
const liveAndTrue = {autoReload: true, autoReloadPeriodInMs: 30000, scalarSmoothing: 0, ignoreOutliers: false};
localStorage.setItem("_tb_global_settings", JSON.stringify({...layout, ...stored, ...liveAndTrue}));
localStorage.setItem("_ignoreYOutliers", "false");  // The tabs other than Time Series read this setting.

const address = new URL(location.href);
if (!address.searchParams.has("pinnedCards")) {
  // Only runs with long epochs log perplexity/valid_part. TensorBoard shows no card for a tag that no run has.
  const tags = ["perplexity/valid", "perplexity/valid_part", "throughput/words_per_sec"];
  const cards = tags.map((tag) => ({plugin: "scalars", tag}));
  address.searchParams.set("pinnedCards", JSON.stringify(cards));
}
if (!address.hash.includes("_smoothingWeight")) {
  address.hash = `${address.hash || "#timeseries"}&_smoothingWeight=0`;  // for the other tabs
}
history.replaceState(null, "", address);
