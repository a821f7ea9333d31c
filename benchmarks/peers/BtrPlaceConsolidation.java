// Consolidates with BtrPlace. Usage: java -cp 'JARS/*' BtrPlaceConsolidation.java PROBLEM SECONDS
// benchmarks.rebalance_peers describes input and output.
//
// BtrPlace has no goal of few hosts. So it is told to switch off the smallest and emptiest hosts,
// twice as many after each success and half as many after each failure.

import java.nio.file.*;
import java.util.*;
import org.btrplace.model.*;
import org.btrplace.model.constraint.*;
import org.btrplace.model.view.ShareableResource;
import org.btrplace.plan.ReconfigurationPlan;
import org.btrplace.scheduler.SchedulerException;
import org.btrplace.scheduler.choco.*;

public class BtrPlaceConsolidation {
    static final int SECONDS_FOR_A_STEP = 5;
    static Model model = new DefaultModel();
    static List<SatConstraint> rules = new ArrayList<>();

    public static void main(String[] arguments) throws Exception {
        long end = System.currentTimeMillis() + 1000L * Integer.parseInt(arguments[1]);
        var cores = new ShareableResource("cores");
        var memory = new ShareableResource("memory");
        model.attach(cores);
        model.attach(memory);
        var nodes = new LinkedHashMap<String, Node>();
        var names = new HashMap<Element, String>();
        var racks = new HashMap<String, Set<Node>>();
        var apart = new HashMap<String, Set<VM>>();
        var waiting = new ArrayList<Node>();
        for (String line : Files.readAllLines(Path.of(arguments[0]))) {
            String[] row = line.split("\t", -1); // name host cores memory_mb rack pinned apart domain
            if (row[0].equals("name")) continue;
            if (row[1].isEmpty()) {
                Node node = model.newNode();
                model.getMapping().addOnlineNode(node);
                cores.setCapacity(node, Integer.parseInt(row[2]));
                memory.setCapacity(node, Integer.parseInt(row[3]) / 256);
                racks.computeIfAbsent(row[4], rack -> new HashSet<>()).add(node);
                nodes.put(row[0], node);
                names.put(node, row[0]);
                waiting.add(node);
                continue;
            }
            VM vm = model.newVM();
            model.getMapping().addRunningVM(vm, nodes.get(row[1]));
            cores.setConsumption(vm, Integer.parseInt(row[2]));
            memory.setConsumption(vm, (Integer.parseInt(row[3]) + 255) / 256);
            names.put(vm, row[0]);
            if (!row[4].isEmpty()) rules.add(new Fence(vm, racks.get(row[4])));
            if (!row[5].isEmpty()) {
                rules.add(new Root(vm));
                waiting.remove(nodes.get(row[1]));
            }
            if (!row[6].isEmpty()) apart.computeIfAbsent(row[6], group -> new HashSet<>()).add(vm);
        }
        apart.values().forEach(vms -> rules.add(new Spread(vms, true)));

        int step = Math.max(waiting.size() / 8, 1);
        while (!waiting.isEmpty() && System.currentTimeMillis() + 1000 < end) {
            waiting.sort(Comparator.comparing((Node node) -> cores.getCapacity(node))
                    .thenComparing(node -> cores.sumConsumptions(model.getMapping().getRunningVMs(node), false)));
            List<Node> batch = waiting.subList(0, Math.min(step, waiting.size()));
            boolean done = switchOff(batch, true, end) || step == 1 && switchOff(batch, false, end);
            if (done || step == 1) batch.clear();
            step = done ? step * 2 : Math.max(step / 2, 1);
        }
        Mapping mapping = model.getMapping();
        for (VM vm : mapping.getRunningVMs()) {
            System.out.println("placed\t" + names.get(vm) + "\t" + names.get(mapping.getVMLocation(vm)));
        }
    }

    /** With repair, only the VMs of these hosts may move. */
    static boolean switchOff(List<Node> hosts, boolean repair, long end) {
        var constraints = new ArrayList<>(rules);
        constraints.addAll(Offline.newOffline(hosts));
        constraints.addAll(Offline.newOffline(model.getMapping().getOfflineNodes()));
        long left = (end - System.currentTimeMillis()) / 1000;
        var scheduler = new DefaultChocoScheduler();
        scheduler.doRepair(repair);
        scheduler.setTimeLimit((int) Math.max(Math.min(left, SECONDS_FOR_A_STEP), 1));
        try {
            ReconfigurationPlan plan = scheduler.solve(model, constraints, new MinMigrations());
            if (plan != null) model = plan.getResult();
            return plan != null;
        } catch (SchedulerException undecided) {
            return false;
        }
    }
}
